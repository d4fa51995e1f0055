//! Writes a value as expressions of one group, pulling in whatever has not been placed elsewhere.
//!
//! Nothing here changes the planner: an attempt either yields an [`Extension`] to commit, or names
//! the [`Obstacle`] in its way.

use super::coordinates::{self, Coordinates, Snag, before_view, permute};
use super::group::{Group, GroupId};
use super::planner::Planner;
use super::{Affine, Expr, ExprId, Guard, Load, Lookup, Typed};
use crate::DType;
use crate::ir::{Dim, Instruction, NodeId, Op, ReduceKind, ScalarOp, Value};
use crate::tensor::Scalar;

/// The most parts of a concatenation that are read through selects and not copied together first.
pub const SELECTED_PARTS: usize = 4;
/// The longest row that is reduced in the same kernel that goes on to use, or has made, its
/// elements. One row is one block's work, so longer ones would leave the device idle.
const FUSED_ROW: i64 = 32768;
/// Rows that keep it busy may be longer, as for a softmax over a vocabulary.
const FUSED_ROW_AMONG_MANY: i64 = 8 * FUSED_ROW;

pub enum Obstacle {
    Split {
        position: usize,
        inner: Dim,
    },
    /// This value must be in memory first.
    Unstored(Value),
    /// The value cannot be computed in this group.
    Conflict,
}

type Attempt<T> = Result<T, Obstacle>;

/// What a group gains by computing one more value.
#[derive(Default)]
pub struct Extension {
    pub body: Vec<Typed>,
    pub at: Coordinates,
    pub expr: ExprId,
    /// For a reduction, the group's new [`Group::row`].
    pub row: Vec<(Dim, Affine)>,
    pub absorbed: Vec<NodeId>,
}

pub struct Inliner<'a> {
    planner: &'a Planner<'a>,
    id: GroupId,
    group: &'a Group,
    extension: Extension,
}

impl<'a> Inliner<'a> {
    pub fn attempt(planner: &'a Planner<'a>, id: GroupId, value: Value) -> Attempt<Extension> {
        let mut inliner =
            Self { planner, id, group: &planner.groups[id], extension: Extension::default() };
        let instruction = &planner.module[value.node];
        let (at, expr) = match &instruction.op {
            Op::Reduce { kind, axes } if planner.is_pending(value) => {
                inliner.extension.absorbed.push(value.node);
                inliner.reduce(*kind, axes, instruction.inputs[0])?
            }
            _ => {
                let at = inliner.seed_or_locate(value)?;
                let expr = inliner.pull(value, &at)?;
                (at, expr)
            }
        };
        Ok(Extension { at, expr, ..inliner.extension })
    }

    fn loops(&self) -> usize {
        self.group.loops().len()
    }

    fn seed_or_locate(&self, value: Value) -> Attempt<Coordinates> {
        match &self.group.seed {
            Some(seed) => Ok(seed.clone()),
            None => self.locate(value)?.ok_or(Obstacle::Conflict),
        }
    }

    fn moving_loops<'c>(&self, at: impl Iterator<Item = &'c Affine> + Clone) -> Vec<usize> {
        (0..self.loops())
            .filter(|&position| at.clone().any(|index| index.depends_on(position)))
            .collect()
    }

    fn is_short_row(&self, reduced: &[usize]) -> bool {
        let loops = self.group.loops();
        let row = Dim::product(reduced.iter().map(|&position| &loops[position].extent));
        let rows = Dim::product(loops.iter().map(|each| &each.extent)).exact_div(&row);
        let are_many = rows.is_some_and(|rows| rows.bounds().0 >= self.planner.abilities.busy_rows);
        row.estimate() <= if are_many { FUSED_ROW_AMONG_MANY } else { FUSED_ROW }
    }

    fn reduce(
        &mut self,
        kind: ReduceKind,
        axes: &[usize],
        input: Value,
    ) -> Attempt<(Coordinates, ExprId)> {
        let mut at = self.seed_or_locate(input)?;
        let (reduced, already) =
            (self.moving_loops(axes.iter().map(|&axis| &at[axis])), self.group.reduced_loops());
        let fits = match () {
            () if reduced.is_empty() || self.group.seed.is_some() => true,
            () if self.group.region.contraction.is_some() || !self.is_short_row(&reduced) => false,
            () => already.is_empty() || already == reduced,
        };
        if !fits {
            return Err(Obstacle::Conflict);
        }
        let mut expr = self.pull(input, &at)?;
        if !reduced.is_empty() {
            let ty = self.planner.module.ty(input);
            expr = self.push(Expr::Reduce(kind, expr), ty.dtype);
            self.extension.row =
                axes.iter().map(|&axis| (ty.shape[axis].clone(), at[axis].clone())).collect();
        }
        axes.iter().for_each(|&axis| at[axis] = Affine::constant(0, self.loops()));
        Ok((at, expr))
    }

    /// Where a value lies in the group's loops, going by the members that it is computed from.
    fn locate(&self, value: Value) -> Attempt<Option<Coordinates>> {
        if let Some((id, member)) = self.planner.state(value).member {
            return Ok((id == self.id).then(|| self.group.members[member].at.clone()));
        }
        let module = self.planner.module;
        let mut located = Vec::new();
        for &input in self.planner.aligned_inputs(value) {
            located.extend(self.locate(input)?);
        }
        let Some(at) =
            located.into_iter().rev().max_by_key(|at| self.moving_loops(at.iter()).len())
        else {
            return Ok(None);
        };
        let instruction = &module[value.node];
        let from = &module.ty(instruction.inputs[0]).shape;
        let moved = match &instruction.op {
            Op::Permute(axes) => Ok(permute(&at, axes)),
            Op::Reshape(to) => coordinates::reshape(&at, from, to, self.group.loops()),
            Op::Broadcast(to) => self.spread_over_row(at, from, to),
            _ => Ok(at),
        };
        match moved {
            Ok(at) => Ok(Some(at)),
            Err(Snag::Split { position, inner }) => Err(Obstacle::Split { position, inner }),
            Err(Snag::Irregular) => Ok(None),
        }
    }

    /// Lets the axes along which a row's statistic is broadcast run over the reduced loops.
    fn spread_over_row(
        &self,
        mut at: Coordinates,
        from: &[Dim],
        to: &[Dim],
    ) -> Result<Coordinates, Snag> {
        let reduced = self.group.reduced_loops();
        let stretched: Vec<_> = (0..to.len()).filter(|&axis| from[axis] != to[axis]).collect();
        let is_statistic =
            self.moving_loops(at.iter()).iter().all(|position| !reduced.contains(position));
        let sizes = permute(to, &stretched);
        let fills_row =
            Dim::product(self.group.row.iter().map(|(size, _)| size)) == Dim::product(&sizes);
        if !(is_statistic && fills_row && self.is_short_row(&reduced)) || sizes.contains(&Dim::ZERO)
        {
            return Err(Snag::Irregular);
        }
        let (shape, row): (Vec<_>, Vec<_>) = self.group.row.iter().cloned().unzip();
        let spread = coordinates::reshape(&row, &shape, &sizes, self.group.loops())?;
        stretched.iter().zip(spread).for_each(|(&axis, index)| at[axis] = index);
        Ok(at)
    }

    fn push(&mut self, expr: Expr, dtype: DType) -> ExprId {
        self.extension.body.push(Typed { expr, dtype });
        self.group.region.body.len() + self.extension.body.len() - 1
    }

    fn load_from(&self, value: Value, at: &[Affine]) -> Attempt<Load> {
        let place = self.planner.placed(value).map_err(Obstacle::Unstored)?;
        Ok(place.load(at, self.loops(), self.planner.module.ty(value).dtype))
    }

    /// The expression for the element of `value` at `at`.
    fn pull(&mut self, value: Value, at: &[Affine]) -> Attempt<ExprId> {
        let (module, state) = (self.planner.module, self.planner.state(value));
        let (instruction, ty) = (&module[value.node], module.ty(value));
        let expr = match (&instruction.op, state.member) {
            _ if ty.elements() == 0 => Expr::Constant(Scalar::from_i128(ty.dtype, 0)),
            (Op::Literal(tensor), _) if tensor.len() == 1 => Expr::Constant(tensor.get(0)),
            (_, Some((id, member))) if id == self.id => {
                let member = &self.group.members[member];
                return if member.at == at { Ok(member.expr) } else { Err(Obstacle::Conflict) };
            }
            _ if !self.planner.is_pending(value) => Expr::Load(self.load_from(value, at)?),
            (op, _) => {
                self.extension.absorbed.push(value.node);
                return self.compute(value, op, &instruction.inputs, at);
            }
        };
        Ok(self.push(expr, ty.dtype))
    }

    fn compute(
        &mut self,
        value: Value,
        op: &Op,
        inputs: &[Value],
        at: &[Affine],
    ) -> Attempt<ExprId> {
        let module = self.planner.module;
        let expr = match op {
            Op::Size(size) => Expr::Index(Affine::constant(size, self.loops())),
            Op::Iota(_) => Expr::Index(at[0].clone()),
            Op::Pointwise(op) => Expr::Apply(
                *op,
                inputs.iter().map(|&input| self.pull(input, at)).collect::<Attempt<_>>()?,
            ),
            Op::Pad { amounts, fill } => {
                let starts: Vec<_> = amounts
                    .iter()
                    .map(|(before, after)| (*before != 0 || *after != 0).then_some(before))
                    .collect();
                match module[inputs[0].node] {
                    _ if starts.iter().all(Option::is_none) => return self.pull(inputs[0], at),
                    // Zero stays zero in a cast, which then needs no kernel of its own.
                    Instruction {
                        op: Op::Pointwise(cast @ ScalarOp::Cast(_)),
                        inputs: ref uncast,
                        ..
                    } if fill.bits() == 0
                        && self.planner.is_pending(inputs[0])
                        && self.planner.placed(uncast[0]).is_ok() =>
                    {
                        self.extension.absorbed.push(inputs[0].node);
                        let load = Expr::Load(self.load_part(uncast[0], at, &starts)?);
                        Expr::Apply(cast, vec![self.push(load, module.ty(uncast[0]).dtype)])
                    }
                    _ => {
                        Expr::Load(Load { fill: *fill, ..self.load_part(inputs[0], at, &starts)? })
                    }
                }
            }
            Op::Gather { axis } => Expr::Load(self.gather(value, *axis, inputs, at)?),
            Op::Concat { axis }
                if inputs.len() <= SELECTED_PARTS
                    && !self.planner.is_worth_writing_in_place(inputs)
                    && !self.planner.growths.contains_key(&value.node) =>
            {
                return self.select_part(*axis, inputs, &Dim::ZERO, at);
            }
            view if view.is_view() => {
                return match before_view(view, at, &module.ty(inputs[0]).shape, self.group.loops())
                {
                    Ok(at) => self.pull(inputs[0], &at),
                    Err(Snag::Split { position, inner }) => {
                        Err(Obstacle::Split { position, inner })
                    }
                    Err(Snag::Irregular) => Err(Obstacle::Unstored(value)),
                };
            }
            _ => return Err(Obstacle::Unstored(value)),
        };
        Ok(self.push(expr, module.ty(value).dtype))
    }

    /// Reads a tensor that lies within a larger one, from `starts` on the axes that it does not fill.
    fn load_part(&self, part: Value, at: &[Affine], starts: &[Option<&Dim>]) -> Attempt<Load> {
        let shape = &self.planner.module.ty(part).shape;
        let (mut at, mut guards) = (at.to_vec(), Vec::new());
        for (axis, start) in starts.iter().enumerate() {
            let Some(start) = start else { continue };
            at[axis].offset = &at[axis].offset - *start;
            guards.push(Guard { index: at[axis].clone(), bound: shape[axis].clone() });
        }
        Ok(Load { guards, ..self.load_from(part, &at)? })
    }

    fn select_part(
        &mut self,
        axis: usize,
        parts: &[Value],
        start: &Dim,
        at: &[Affine],
    ) -> Attempt<ExprId> {
        let ty = self.planner.module.ty(parts[0]);
        let starts: Vec<_> = (0..at.len()).map(|other| (other == axis).then_some(start)).collect();
        let first = Expr::Load(self.load_part(parts[0], at, &starts)?);
        let first = self.push(first, ty.dtype);
        if parts.len() == 1 {
            return Ok(first);
        }
        let end = start + &ty.shape[axis];
        let rest = self.select_part(axis, &parts[1..], &end, at)?;
        let compared = [at[axis].clone(), Affine::constant(end, self.loops())]
            .map(|index| self.push(Expr::Index(index), DType::I64));
        let is_first = self.push(Expr::Apply(ScalarOp::Less, compared.into()), DType::Bool);
        Ok(self.push(Expr::Apply(ScalarOp::Select, vec![is_first, first, rest]), ty.dtype))
    }

    fn gather(
        &mut self,
        value: Value,
        axis: usize,
        inputs: &[Value],
        at: &[Affine],
    ) -> Attempt<Load> {
        let (module, indices) = (self.planner.module, &inputs[1..]);
        let data = self.planner.placed(inputs[0]).map_err(Obstacle::Unstored)?;
        let (leading, rest) = at.split_at(axis);
        let (index_at, trailing) = rest.split_at(module.ty(indices[0]).rank());
        let mut lookups = Vec::new();
        let mut at =
            [leading, &vec![Affine::constant(0, self.loops()); indices.len()], trailing].concat();
        for (axis, &index) in (axis..).zip(indices) {
            let (bound, stride) = (data.shape[axis].clone(), data.strides[axis].clone());
            let id = self.pull(index, index_at)?;
            let made = id
                .checked_sub(self.group.region.body.len())
                .map(|own| &self.extension.body[own].expr);
            match made {
                Some(Expr::Index(position)) if self.counts_within(index, &bound) => {
                    at[axis] = position.clone()
                }
                _ => lookups.push(Lookup {
                    index: id,
                    bound,
                    stride,
                    origins: module[value.node].origins.clone(),
                }),
            }
        }
        Ok(Load { lookups, ..self.load_from(inputs[0], &at)? })
    }

    /// Whether a value is a view of positions that all lie on an axis, and so needs no lookup.
    fn counts_within(&self, value: Value, bound: &Dim) -> bool {
        let instruction = &self.planner.module[value.node];
        match &instruction.op {
            Op::Iota(length) => length.at_most(bound),
            op => op.is_view() && self.counts_within(instruction.inputs[0], bound),
        }
    }
}
