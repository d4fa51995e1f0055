//! Starts the groups whose loops come from an instruction of their own: contractions, windows,
//! attention and the primitives that do not fuse.

use super::coordinates::{Coordinates, permute};
use super::group::Group;
use super::planner::Planner;
use super::{
    Affine, Attention, Contraction, Expr, ExprId, Guard, Home, Load, Primitive, Role, Strided, Work,
};
use crate::DType;
use crate::ir::{Dim, NodeId, Op, ReduceKind, ScalarOp, Sliding, Value};
use crate::tensor::Scalar;

/// An image with fewer channels gains nothing from being turned channels-last.
const FEW_CHANNELS: i64 = 8;
/// The most views that are looked through for a repetition of heads.
const LONGEST_REPEAT: usize = 8;

impl Planner<'_> {
    pub fn start_dot(&mut self, value: Value) {
        let (inputs, shape) = (self.narrowest_factors(value), &self.module.ty(value).shape);
        let (m, n) = (shape.len() - 2, shape.len() - 1);
        let usable = |planner: &Self, place: &Strided, axes: &[usize]| {
            planner.is_constant(place)
                || place.is_broadcast()
                || axes.iter().any(|&axis| place.is_contiguous_along(axis))
        };
        let right =
            self.strided_or_row_major(inputs[1], |planner, place| usable(planner, place, &[m, n]));
        let has_one_matrix = (0..m).all(|axis| shape[axis] == 1 || right.strides[axis] != 0);
        let may_turn =
            has_one_matrix && (self.abilities.takes_transposed)(self.module.ty(inputs[0]).dtype);
        let axes: &[_] = if may_turn { &[m, n] } else { &[n] };
        let left =
            self.strided_or_row_major(inputs[0], |planner, place| usable(planner, place, axes));
        let role = |axis: usize| match axis {
            _ if axis == m || (axis < m && right.strides[axis] == 0) => Role::Row,
            _ if axis == n || left.strides[axis] == 0 => Role::Column,
            _ => Role::Batch,
        };
        let kept = shape.iter().enumerate().map(|(axis, size)| (size.clone(), role(axis)));
        let (mut group, mut at) = Group::over(kept.chain([(left.shape[n].clone(), Role::Reduced)]));
        let k = at.remove(n + 1);
        let operand = |place: &Strided, row: &Affine, column: &Affine| {
            let at = [&at[..m], &[row.clone(), column.clone()]].concat();
            place.load(&at, k.strides.len(), self.module.ty(inputs[0]).dtype)
        };
        group.region.contraction = Some(Contraction {
            left: operand(&left, &at[m], &k),
            right: operand(&right, &k, &at[n]),
            gaps: None,
        });
        let product = group.region.push(Expr::Product, self.module.ty(value).dtype);
        self.start(value, group, at, product);
    }

    pub fn start_convolution(&mut self, value: Value, sliding: &[Sliding], groups: usize) {
        let (inputs, ty) = (self.narrowest_factors(value), self.module.ty(value));
        let gaps = self.module[value.node].inputs.get(2).map(|&gaps| self.strided(gaps));
        // With one input channel to a group there is no matrix product to speak of.
        let depthwise = self.module.ty(inputs[1]).shape[1] == 1 && groups > 1 && gaps.is_none();
        let (image, sliding, fill) = self.before_padding(inputs[0], sliding);
        let is_input = matches!(self.module[image.node].op, Op::Parameter { .. });
        let stays = depthwise && is_input && self.abilities.slides_over_planes;
        let image = if stays { self.strided(image) } else { self.channels_last(image) };
        let weights = self.strided(inputs[1]);
        let (outputs, channels) = (weights.shape[0].floor_div(groups), &weights.shape[1]);
        let rows =
            [&ty.shape[0]].into_iter().chain(&ty.shape[2..]).map(|size| (size.clone(), Role::Row));
        let taps =
            weights.shape[2..].iter().chain([channels]).map(|size| (size.clone(), Role::Reduced));
        let roles = if depthwise { [Role::Row; 2] } else { [Role::Batch, Role::Column] };
        let (mut group, counters) = Group::over(
            rows.chain([groups.into(), outputs.clone()].into_iter().zip(roles)).chain(taps),
        );

        let (loops, spatial) = (group.loops().len(), sliding.len());
        let (batch, positions, rest) =
            (&counters[0], &counters[1..=spatial], &counters[spatial + 1..]);
        let (part, output, taps, channel) =
            (&rest[0], &rest[1], &rest[2..2 + spatial], &rest[2 + spatial]);
        let output = output.plus(part, &outputs);
        let dtype = self.module.ty(inputs[0]).dtype;
        let left = sliding_load(
            &image,
            &[batch.clone(), channel.plus(part, channels)],
            positions,
            taps,
            &sliding,
            loops,
            dtype,
        );
        let left = Load { fill, ..left };
        let weight = [&[output.clone(), channel.clone()], taps].concat();
        let right = weights.load(&weight, loops, dtype);
        let sum = if depthwise {
            let factors = [left, right].map(|load| {
                let factor = group.region.push(Expr::Load(load), dtype);
                if dtype == ty.dtype {
                    factor
                } else {
                    group.region.push(Expr::Apply(ScalarOp::Cast(ty.dtype), vec![factor]), ty.dtype)
                }
            });
            let product = group.region.push(Expr::Apply(ScalarOp::Mul, factors.into()), ty.dtype);
            reduce_window(&mut group, ReduceKind::Sum, product, ty.dtype)
        } else {
            let gaps = gaps.map(|gaps| gaps.load(&weight, loops, DType::Bool));
            group.region.contraction = Some(Contraction { left, right, gaps });
            group.region.push(Expr::Product, ty.dtype)
        };
        self.start(value, group, [&[batch.clone(), output], positions].concat(), sum);
    }

    pub fn start_window(
        &mut self,
        value: Value,
        kind: ReduceKind,
        window: &[usize],
        sliding: &[Sliding],
    ) {
        let (input, ty) = (self.strided(self.module[value.node].inputs[0]), self.module.ty(value));
        let kept = ty.shape.iter().map(|size| (size.clone(), Role::Row));
        let (mut group, mut at) =
            Group::over(kept.chain(window.iter().map(|&size| (size.into(), Role::Reduced))));
        let taps = at.split_off(ty.rank());
        let (leading, positions) = at.split_at(ty.rank() - window.len());
        let load =
            sliding_load(&input, leading, positions, &taps, sliding, group.loops().len(), ty.dtype);
        let element =
            group.region.push(Expr::Load(Load { fill: kind.identity(ty.dtype), ..load }), ty.dtype);
        let result = reduce_window(&mut group, kind, element, ty.dtype);
        self.start(value, group, at, result);
        if let Some(group) = self.groups.last_mut() {
            group.follow_widest_load();
        }
    }

    pub fn start_attention(&mut self, value: Value, scale: Scalar, zero_empty_rows: bool) {
        let inputs = &self.module[value.node].inputs;
        let is_aligned = |place: &Strided| {
            let last = place.shape.len() - 1;
            let unit = [8, 4, 2, 1]
                .map(Dim::from)
                .into_iter()
                .find(|unit| place.shape[last].exact_div(unit).is_some());
            let steps =
                (0..last).filter(|&axis| place.shape[axis] != 1).map(|axis| &place.strides[axis]);
            place.is_contiguous_along(last)
                && unit.is_some_and(|unit| {
                    steps.chain([&place.offset]).all(|step| step.exact_div(&unit).is_some())
                })
        };
        let shared = [1, 2].map(|position| self.shared_heads(inputs[position]).filter(is_aligned));
        let mut operand = |input: Value, any_strides: bool| {
            let suits = |_: &Self, place: &Strided| {
                with_four_axes(place).is_some() && (any_strides || is_aligned(place))
            };
            with_four_axes(&self.strided_or_row_major(input, suits))
                .expect("a row-major tensor takes any shape")
        };
        let [q, k, v] = [0, 1, 2].map(|position: usize| {
            let shared =
                position.checked_sub(1).and_then(|at| with_four_axes(shared[at].as_ref()?));
            shared.unwrap_or_else(|| operand(inputs[position], false))
        });
        let bias = inputs.get(3).map(|&bias| operand(bias, true));

        let (buffer, shape) = (self.add_buffer(value, Home::Arena), &self.module.ty(value).shape);
        let wanted = Strided::dense(buffer, shape, &self.order_read_in(value));
        let place = if is_aligned(&wanted) && with_four_axes(&wanted).is_some() {
            wanted
        } else {
            Strided::row_major(buffer, shape)
        };
        let output = with_four_axes(&place).expect("a row-major tensor takes any shape");
        self.state_mut(value).stored = Some(place);
        self.start_fixed(
            value.node,
            Work::Attention(Attention { q, k, v, bias, output, scale, zero_empty_rows }),
        );
    }

    /// For keys or values in which each head is repeated, the place of the distinct heads.
    fn shared_heads(&mut self, value: Value) -> Option<Strided> {
        let module = self.module;
        let input =
            |view: &Value| module[view.node].op.is_view().then(|| module[view.node].inputs[0]);
        let mut views = std::iter::successors(Some(value), input).take(LONGEST_REPEAT);
        let stretched = views.find(|view| matches!(module[view.node].op, Op::Broadcast(_)))?;
        let distinct = input(&stretched)?;
        let sharers = module.ty(stretched).elements().exact_div(&module.ty(distinct).elements())?;
        let [batch, heads, rows, columns] = &module.ty(value).shape[..] else { return None };
        let heads = heads.exact_div(&sharers).filter(|_| sharers.constant() > Some(1))?;
        self.strided(distinct);
        let shape = [batch.clone(), heads, sharers, rows.clone(), columns.clone()];
        let mut place = self.placed_as(value, &shape).ok()?;
        place.shape.remove(2);
        (place.strides.remove(2) == 0).then_some(place)
    }

    pub fn start_primitive(&mut self, node: NodeId) {
        let instruction = &self.module[node];
        let inputs = instruction.inputs.iter().map(|&input| {
            let elements = self.module.ty(input).elements();
            let place = self.strided_or_row_major(input, |planner, place| {
                place.is_row_major() && planner.buffers[place.buffer].elements == elements
            });
            Strided::row_major(place.buffer, &place.shape)
        });
        let inputs = inputs.collect();
        let outputs = (0..instruction.types.len()).map(|result| {
            let value = Value { node, result };
            let position = self.module.outputs().iter().position(|&output| output == value);
            self.adopt(value, position.map_or(Home::Arena, Home::Output));
            self.strided(value)
        });
        let outputs = outputs.collect();
        self.start_fixed(
            node,
            Work::Primitive(Primitive { op: instruction.op.clone(), inputs, outputs }),
        );
    }

    fn start(&mut self, value: Value, group: Group, at: Coordinates, expr: ExprId) {
        let reads = group.region.loads().map(|load| load.access.buffer).collect();
        let id = self.add_group(group);
        self.order_after(id, reads);
        self.credit(id, value.node);
        self.state_mut(value).member = Some((id, self.add_member(id, at, expr)));
    }

    fn start_fixed(&mut self, node: NodeId, work: Work) {
        let (reads, writes) = (work.reads(), work.writes());
        let id = self.add_group(Group { fixed: Some(work), ..Group::default() });
        self.order_after(id, reads);
        self.credit(id, node);
        writes.into_iter().for_each(|buffer| self.writers[buffer].push(id));
    }

    /// A product's operands, or the 16-bit floats that both were widened from: the sums are f32 either way.
    fn narrowest_factors(&self, dot: Value) -> [Value; 2] {
        let factors = [0, 1].map(|position| self.module[dot.node].inputs[position]);
        let narrow = factors.map(|factor| match &self.module[factor.node] {
            widened if widened.op == Op::Pointwise(ScalarOp::Cast(DType::F32)) => widened.inputs[0],
            _ => factor,
        });
        let [left, right] = narrow.map(|factor| self.module.ty(factor).dtype);
        if left == right && matches!(left, DType::F16 | DType::BF16) { narrow } else { factors }
    }

    /// An image, how a window slides over it and what lies around it. Quantised models pad with
    /// their zero point, which then takes no kernel if the target allows.
    fn before_padding(&self, image: Value, sliding: &[Sliding]) -> (Value, Vec<Sliding>, Scalar) {
        let (instruction, dtype) = (&self.module[image.node], self.module.ty(image).dtype);
        let is_none = |before: &Dim, after: &Dim| *before == 0 && *after == 0;
        match &instruction.op {
            Op::Pad { amounts, fill }
                if self.abilities.pads_with_any_byte
                    && matches!(dtype, DType::I8 | DType::U8)
                    && self.is_pending(image)
                    && amounts[..2].iter().all(|(before, after)| is_none(before, after))
                    && sliding.iter().all(|axis| is_none(&axis.before, &axis.after)) =>
            {
                let padded = sliding.iter().zip(amounts[2..].iter().cloned());
                let padded =
                    padded.map(|(axis, (before, after))| Sliding { before, after, ..*axis });
                (instruction.inputs[0], padded.collect(), *fill)
            }
            _ => (image, sliding.to_vec(), Scalar::from_i128(dtype, 0)),
        }
    }

    fn is_constant(&self, place: &Strided) -> bool {
        matches!(self.buffers[place.buffer].home, Home::Constant(_))
    }

    fn channels_last(&mut self, image: Value) -> Strided {
        let order = [0].into_iter().chain(2..self.module.ty(image).rank()).chain([1]).collect();
        // Storing the views on the way would only add kernels.
        if matches!(self.module[image.node].op, Op::Reshape(_))
            && self.placed(image).is_err()
            && self.source_groups(image).is_empty()
        {
            return self.copy(image, order);
        }
        let place = self.strided(image);
        let is_input = matches!(self.buffers[place.buffer].home, Home::Input(_));
        if place.is_contiguous_along(1) || (is_input && place.shape[1].estimate() < FEW_CHANNELS) {
            return place;
        }
        self.copy(image, order)
    }

    /// The order of a value's axes after the transposes that it goes through next.
    fn order_read_in(&self, mut value: Value) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.module.ty(value).rank()).collect();
        while let Some(user) = self.module.users(value.node).next()
            && let Op::Permute(axes) = &self.module[user].op
        {
            (order, value) = (permute(&order, axes), user.into());
        }
        order
    }
}

fn reduce_window(group: &mut Group, kind: ReduceKind, element: ExprId, dtype: DType) -> ExprId {
    if group.reduced_loops().is_empty() {
        element
    } else {
        group.region.push(Expr::Reduce(kind, element), dtype)
    }
}

/// Reads the element under each tap of a window at each of its positions.
fn sliding_load(
    input: &Strided,
    leading: &[Affine],
    positions: &[Affine],
    taps: &[Affine],
    sliding: &[Sliding],
    loops: usize,
    dtype: DType,
) -> Load {
    let (mut at, mut guards) = (leading.to_vec(), Vec::new());
    for ((position, tap), axis) in positions.iter().zip(taps).zip(sliding) {
        let index = Affine::constant(-&axis.before, loops)
            .plus(position, &axis.stride.into())
            .plus(tap, &axis.dilation.into());
        if axis.before != 0 || axis.after != 0 {
            guards.push(Guard { index: index.clone(), bound: input.shape[at.len()].clone() });
        }
        at.push(index);
    }
    Load { guards, ..input.load(&at, loops, dtype) }
}

/// `[batch, head, row, column]`, with further leading axes merged into the batch.
fn with_four_axes(place: &Strided) -> Option<Strided> {
    let shape = [&[Dim::ONE, Dim::ONE], &place.shape[..]].concat();
    let (batch, rest) = shape.split_at(shape.len() - 3);
    let shape = [&[Dim::product(batch)], rest].concat();
    let mut reshaped = if place.is_row_major() {
        Strided::row_major(place.buffer, &shape)
    } else {
        place.reshaped(&shape)?
    };
    // The stride of an axis of length 1 is free; these keep the alignment that kernels count on.
    for axis in (0..4).filter(|&axis| shape[axis] == 1) {
        reshaped.strides[axis] = usize::from(axis == 3).into();
    }
    Some(reshaped)
}
