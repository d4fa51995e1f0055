//! Removes the kernels that only take the mean and variance of rows that a contraction has made.
//!
//! That contraction writes the sum and the squared deviations of every [`PART`] columns instead, and
//! each contraction that needs a statistic merges a row's parts while it waits for its operands.

use rustc_hash::FxHashMap;

use super::driver::DeviceFacts;
use super::families;
use crate::DType;
use crate::ir::{Dim, ReduceKind, ScalarOp};
use crate::plan::{
    Access, Affine, Buffer, BufferId, Expr, ExprId, Home, Load, Plan, Region, Role, Store, Typed,
    Work,
};
use crate::tensor::Scalar;

/// The columns whose moments are written together.
pub const PART: usize = 32;
/// A reader holds a quarter of a row's parts in registers.
const LONGEST_ROW: usize = 2048;

pub fn fits(device: &DeviceFacts, width: usize) -> bool {
    families::is_hopper_type(device, DType::F16)
        && width.is_multiple_of(PART)
        && (PART..=LONGEST_ROW).contains(&width)
}

/// Rewrites the plan, and gives the number of parts in a row of each buffer of moments.
///
/// Such a buffer holds `[row][part][2]`, and is accessed in a way of its own. A store at a row's
/// start writes the parts of that row's values; a load there gives the row's sum, and one after it
/// the sum of squared deviations from the row's mean.
pub fn gather(plan: &mut Plan, device: &DeviceFacts) -> FxHashMap<BufferId, usize> {
    let (mut writers, mut readers) =
        (vec![Vec::new(); plan.buffers.len()], vec![Vec::new(); plan.buffers.len()]);
    for (position, step) in plan.steps.iter().enumerate() {
        step.writes().into_iter().for_each(|buffer| writers[buffer].push(position));
        step.reads().into_iter().for_each(|buffer| readers[buffer].push(position));
    }
    let mut gatherer = Gatherer { plan, device, writers, readers, parts: FxHashMap::default() };
    let removed: Vec<_> = (0..gatherer.plan.steps.len())
        .map(|position| gatherer.remove(position).is_some())
        .collect();
    let (parts, mut removed) = (gatherer.parts, removed.into_iter());
    plan.steps.retain(|_| removed.next() != Some(true));
    parts
}

struct Gatherer<'a> {
    plan: &'a mut Plan,
    device: &'a DeviceFacts,
    writers: Vec<Vec<usize>>,
    readers: Vec<Vec<usize>>,
    parts: FxHashMap<BufferId, usize>,
}

impl Gatherer<'_> {
    /// Has the neighbours of a step do its work, if it takes only statistics and they all can.
    fn remove(&mut self, position: usize) -> Option<()> {
        let Work::Region(region) = &self.plan.steps[position].work else { return None };
        let statistics = Statistics::of(region).filter(|found| fits(self.device, found.width))?;
        let (moments, parts) = (self.plan.buffers.len(), statistics.width / PART);
        let &[producer] = &self.writers[statistics.source][..] else { return None };
        let mut rewritten = vec![(producer, self.emitting(producer, &statistics, moments)?)];
        let results: Vec<_> = region.stores.iter().map(|store| store.access.buffer).collect();
        let is_private = |&buffer: &BufferId| {
            self.plan.buffers[buffer].home == Home::Arena && self.writers[buffer].len() == 1
        };
        results.iter().all(is_private).then_some(())?;
        let mut consumers: Vec<_> =
            results.iter().flat_map(|&buffer| self.readers[buffer].clone()).collect();
        consumers.sort_unstable();
        consumers.dedup();
        for consumer in consumers {
            rewritten.push((consumer, self.merging(consumer, &statistics, moments)?));
        }
        let rows =
            self.plan.buffers[statistics.source].elements.exact_div(&statistics.width.into())?;
        self.plan.buffers.push(Buffer {
            dtype: DType::F32,
            elements: rows * (2 * parts),
            home: Home::Arena,
        });
        self.parts.insert(moments, parts);
        let origins = self.plan.steps[position].origins.clone();
        self.plan.steps[producer].origins =
            [&self.plan.steps[producer].origins[..], &origins].concat().into();
        rewritten
            .into_iter()
            .for_each(|(at, region)| self.plan.steps[at].work = Work::Region(region));
        Some(())
    }

    fn contraction(&self, position: usize) -> Option<&Region> {
        let Work::Region(region) = &self.plan.steps[position].work else { return None };
        let dtype = self.plan.buffers[region.contraction.as_ref()?.left.access.buffer].dtype;
        (dtype == DType::F16 && families::hopper_depth(region).is_some()).then_some(region)
    }

    fn emitting(
        &self,
        position: usize,
        statistics: &Statistics,
        moments: BufferId,
    ) -> Option<Region> {
        let mut region = self.contraction(position)?.clone();
        let Store { access, value } =
            region.stores.iter().find(|store| store.access.buffer == statistics.source)?.clone();
        let (columns, mut at) = (region.loops_of(Role::Column), access.at);
        let is_whole_row = columns.len() == 1
            && region.extent(Role::Column) == statistics.width as i64
            && at.strides[columns.start] == 1;
        let is_first =
            !region.stores.iter().any(|store| self.parts.contains_key(&store.access.buffer));
        // A thread has a quarter of a part only where the weights are packed.
        let is_packed = matches!(
            self.plan.buffers[region.contraction.as_ref()?.right.access.buffer].home,
            Home::Constant(_)
        );
        (is_whole_row && is_first && is_packed && region.body[value].dtype == DType::F16)
            .then_some(())?;
        at.strides[columns.start] = Dim::ZERO;
        let at = statistics.moments_at(&divided(&at, statistics.width)?);
        region.stores.push(Store { access: Access { buffer: moments, at }, value });
        Some(region)
    }

    fn merging(
        &self,
        position: usize,
        statistics: &Statistics,
        moments: BufferId,
    ) -> Option<Region> {
        let old = self.contraction(position)?;
        let store_of = |load: &Load| {
            statistics.region.stores.iter().find(|store| store.access.buffer == load.access.buffer)
        };
        let operands = old.contraction.as_ref()?;
        let merges_others = old.loads().any(|load| self.parts.contains_key(&load.access.buffer));
        (!merges_others && store_of(&operands.left).or(store_of(&operands.right)).is_none())
            .then_some(())?;
        let (mut region, mut renamed, mut row) =
            (Region { body: Vec::new(), ..old.clone() }, Vec::new(), None);
        let mut is_normalised = Vec::new();
        for typed in &old.body {
            // The first narrowing ends the norm: any later one is the model's own.
            let is_statistic = matches!(&typed.expr, Expr::Load(load) if store_of(load).is_some());
            let inherits = typed.expr.operands().iter().any(|&operand| is_normalised[operand]);
            is_normalised.push(typed.dtype == DType::F32 && (is_statistic || inherits));
            let id = match &typed.expr {
                Expr::Load(load) if let Some(store) = store_of(load) => {
                    let at = &load.access.at;
                    let is_plain = load.guards.is_empty() && load.lookups.is_empty();
                    let is_by_row = !old.loops_of(Role::Column).any(|column| at.depends_on(column));
                    (is_plain && is_by_row && *row.get_or_insert(at) == at).then_some(())?;
                    statistics.write_into(
                        &mut region,
                        store.value,
                        &Access { buffer: moments, at: statistics.moments_at(at) },
                    )
                }
                Expr::Load(load) if !load.lookups.is_empty() => return None,
                // A norm's result is an f16 intermediate like any other, and needs no rounding.
                Expr::Apply(ScalarOp::Cast(DType::F16), wide) if is_normalised[wide[0]] => {
                    let one =
                        region.push(Expr::Constant(Scalar::from_f64(DType::F16, 1.0)), DType::F16);
                    region.push(Expr::Apply(ScalarOp::Mul, vec![renamed[wide[0]], one]), DType::F16)
                }
                expr => region.push(expr.renamed(&renamed), typed.dtype),
            };
            renamed.push(id);
        }
        region.stores.iter_mut().for_each(|store| store.value = renamed[store.value]);
        region.drop_unused();
        Some(region)
    }
}

/// A region that stores, for each row of a dense matrix, functions of its sum and sum of squares.
struct Statistics<'a> {
    region: &'a Region,
    source: BufferId,
    width: usize,
}

enum Total {
    Sum,
    /// Of the differences from a value that is the same throughout the row, or from zero.
    Squares(Option<ExprId>),
}

impl<'a> Statistics<'a> {
    fn of(region: &'a Region) -> Option<Self> {
        let (loads, reduced): (Vec<_>, _) =
            (region.loads().collect(), region.loops_of(Role::Reduced));
        let &[Load { access, guards, lookups, .. }] = &loads[..] else { return None };
        (reduced.len() == 1 && guards.is_empty() && lookups.is_empty()).then_some(())?;
        let statistics = Self {
            region,
            source: access.buffer,
            width: region.extent(Role::Reduced).constant()? as usize,
        };
        let mut rows = access.at.clone();
        (std::mem::replace(&mut rows.strides[reduced.start], Dim::ZERO) == 1).then_some(())?;
        let rows = divided(&rows, statistics.width)?;
        let is_known = |typed: &Typed| match typed.expr {
            Expr::Reduce(kind, operand) => {
                kind == ReduceKind::Sum && statistics.total(operand).is_some()
            }
            _ => !matches!(typed.expr, Expr::Index(_)),
        };
        (region.stores.iter().all(|store| store.access.at == rows)
            && region.body.iter().all(is_known))
        .then_some(statistics)
    }

    fn before_widening(&self, id: ExprId) -> &'a Expr {
        match &self.region.body[id].expr {
            Expr::Apply(ScalarOp::Cast(DType::F32), operands) => self.before_widening(operands[0]),
            expr => expr,
        }
    }

    fn total(&self, term: ExprId) -> Option<Total> {
        let is_element = |id| matches!(self.before_widening(id), Expr::Load(_));
        let squared = match self.before_widening(term) {
            Expr::Load(_) => return Some(Total::Sum),
            Expr::Apply(ScalarOp::Mul, factors) if factors[0] == factors[1] => factors[0],
            _ => return None,
        };
        let varies = self.region.varies_along(self.region.loops_of(Role::Reduced));
        match self.before_widening(squared) {
            Expr::Load(_) => Some(Total::Squares(None)),
            Expr::Apply(ScalarOp::Sub, pair) if is_element(pair[0]) && !varies[pair[1]] => {
                Some(Total::Squares(Some(pair[1])))
            }
            _ => None,
        }
    }

    fn moments_at(&self, row: &Affine) -> Affine {
        Affine::constant(0, row.strides.len()).plus(row, &(2 * self.width / PART).into())
    }

    /// Writes one of this region's statistics into another, in terms of the moments at `moments`.
    fn write_into(&self, region: &mut Region, id: ExprId, moments: &Access) -> ExprId {
        use ScalarOp::{Add, Div, Mul, Sub};
        let Typed { expr, dtype } = &self.region.body[id];
        let mut moment = |which: usize| {
            let at = Affine { offset: &moments.at.offset + which, ..moments.at.clone() };
            region.push(Expr::Load(Load::plain(Access { at, ..*moments }, DType::F32)), DType::F32)
        };
        let (sum, deviations) = (moment(0), moment(1));
        match expr {
            Expr::Reduce(_, term) if let Some(Total::Squares(centre)) = self.total(*term) => {
                let centre = centre.map(|centre| self.write_into(region, centre, moments));
                let width = region.push(Expr::Constant(Scalar::new(self.width as f32)), DType::F32);
                let mut apply = |op, a, b| region.push(Expr::Apply(op, vec![a, b]), DType::F32);
                let mean = apply(Div, sum, width);
                let distance = centre.map_or(mean, |centre| apply(Sub, mean, centre));
                let square = apply(Mul, distance, distance);
                let excess = apply(Mul, square, width);
                apply(Add, deviations, excess)
            }
            Expr::Reduce(..) => sum,
            Expr::Apply(op, operands) => {
                let operands = operands
                    .iter()
                    .map(|&operand| self.write_into(region, operand, moments))
                    .collect();
                region.push(Expr::Apply(*op, operands), *dtype)
            }
            constant => region.push(constant.clone(), *dtype),
        }
    }
}

fn divided(at: &Affine, width: usize) -> Option<Affine> {
    let strides =
        at.strides.iter().map(|stride| stride.exact_div(&width.into())).collect::<Option<_>>()?;
    Some(Affine { offset: at.offset.exact_div(&width.into())?, strides })
}
