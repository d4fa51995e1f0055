//! What reports say about a step: its name, its text, and how much work it is.

use std::collections::BTreeMap;
use std::fmt;

use super::{Access, BufferId, Expr, Plan, Primitive, Region, Role, Step, Work};
use crate::ir::{Dim, Op, ScalarOp};

impl Region {
    fn kind(&self) -> &'static str {
        let slides = self.loads().any(|load| !load.guards.is_empty());
        match &self.contraction {
            Some(_) if slides || self.loops_of(Role::Reduced).len() > 1 => "convolution",
            Some(_) => "gemm",
            None if self.loops_of(Role::Reduced).is_empty() => "pointwise",
            None if slides => "window",
            None => "reduce",
        }
    }

    /// Its extents and operations, as a step's text has them.
    fn attributes(&self) -> String {
        let roles =
            [("batch", Role::Batch), ("m", Role::Row), ("n", Role::Column), ("k", Role::Reduced)];
        let present = roles.into_iter().filter(|(_, role)| !self.loops_of(*role).is_empty());
        let mut attributes: Vec<_> =
            present.map(|(name, role)| format!("{name}={}", self.extent(role))).collect();
        let mut ops = Vec::new();
        for typed in &self.body {
            let name = match &typed.expr {
                Expr::Apply(ScalarOp::Cast(_), _) => continue,
                Expr::Apply(op, _) => op.name(),
                Expr::Reduce(kind, _) => format!("reduce_{kind:?}").to_lowercase(),
                Expr::Load(load) if !load.lookups.is_empty() => "gather".into(),
                _ => continue,
            };
            if !ops.contains(&name) {
                ops.push(name);
            }
        }
        attributes.extend((!ops.is_empty()).then(|| format!("ops={{{}}}", ops.join(", "))));
        attributes.join(",")
    }

    /// For each access, its buffer and how many elements it may touch.
    fn reaches(&self) -> impl Iterator<Item = (BufferId, Dim)> {
        let all = Dim::product(self.loops.iter().map(|each| &each.extent));
        let loads = self.loads().map(move |load| match load.lookups.is_empty() {
            true => (load.access.buffer, self.reach(&load.access)),
            false => (load.access.buffer, all.clone()),
        });
        loads
            .chain(self.stores.iter().map(|store| (store.access.buffer, self.reach(&store.access))))
    }

    /// How many elements an access reaches, if it reaches none twice.
    fn reach(&self, access: &Access) -> Dim {
        let moving =
            self.loops.iter().enumerate().filter(|(position, _)| access.at.depends_on(*position));
        Dim::product(moving.map(|(_, each)| &each.extent))
    }
}

impl Step {
    /// The kind of kernel, by which a report groups steps.
    pub fn name(&self) -> String {
        match &self.work {
            Work::Region(region) => region.kind().into(),
            Work::Together(regions) => regions[regions.len() - 1].kind().into(),
            Work::Attention(_) => "attention".into(),
            Work::Primitive(primitive) => primitive.op.name(),
        }
    }

    /// The arithmetic in matrix products, counting a multiply-add as two.
    pub fn flops(&self) -> Dim {
        match &self.work {
            Work::Region(_) | Work::Together(_) => {
                let products = self.work.regions().iter().filter(|it| it.contraction.is_some());
                let points = |it: &Region| Dim::product(it.loops.iter().map(|each| &each.extent));
                products.fold(Dim::ZERO, |sum, product| sum + points(product) * 2)
            }
            Work::Attention(attention) => {
                let (q, v) = (&attention.q.shape, &attention.v.shape);
                Dim::product(&q[..3]) * &v[2] * (&q[3] + &v[3]) * 2
            }
            Work::Primitive(Primitive { op: Op::PackedDot, inputs, .. }) => {
                Dim::product(&inputs[0].shape) * &inputs[1].shape[0] * 2
            }
            _ => Dim::ZERO,
        }
    }

    /// The bytes that the step has to read and write at least.
    pub fn bytes(&self, plan: &Plan) -> Dim {
        let reached: Vec<(BufferId, Dim)> = match &self.work {
            Work::Region(_) | Work::Together(_) => {
                self.work.regions().iter().flat_map(Region::reaches).collect()
            }
            _ => self
                .reads()
                .into_iter()
                .chain(self.writes())
                .map(|buffer| (buffer, plan.buffers[buffer].elements.clone()))
                .collect(),
        };
        let mut elements = BTreeMap::new();
        for (buffer, count) in reached {
            let sum = elements.entry(buffer).or_insert(Dim::ZERO);
            *sum = &*sum + count;
        }
        elements.into_iter().fold(Dim::ZERO, |bytes, (buffer, count)| {
            bytes + count.least(&plan.buffers[buffer].elements) * plan.buffers[buffer].dtype.size()
        })
    }
}

/// For example `gemm[m=128,n=3072,k=768,ops={add, gelu}](b4,b5,b6) -> b7`.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attributes = match &self.work {
            Work::Region(_) | Work::Together(_) => {
                Vec::from_iter(self.work.regions().iter().map(Region::attributes)).join("; ")
            }
            Work::Attention(attention) => {
                format!("q={:?},v={:?}", attention.q.shape, attention.v.shape)
            }
            Work::Primitive(primitive) => format!("shape={:?}", primitive.outputs[0].shape),
        };
        let list = |mut buffers: Vec<BufferId>| {
            buffers.dedup();
            buffers.iter().map(|buffer| format!("b{buffer}")).collect::<Vec<_>>().join(",")
        };
        write!(
            f,
            "{}[{attributes}]({}) -> {}",
            self.name(),
            list(self.reads()),
            list(self.writes())
        )
    }
}
