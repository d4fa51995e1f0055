//! Caches: outputs that extend an input along one axis, as a decoder's keys and values do.
//!
//! Both lie in memory with room for more positions than they have. A run says how much room, and how
//! many positions to copy: none, if the output shares the input's memory.

use super::group::Group;
use super::insertion::Insertion;
use super::planner::Planner;
use super::{
    Affine, Expr, ExprId, Guard, Home, Load, Lookup, Plan, Region, Role, Step, Store, Strided,
};
use crate::DType;
use crate::ir::{Dim, Module, Op, ScalarOp, Sizes, Symbol, Value};
use crate::tensor::Scalar;

/// Caches that have the same lengths, and so grow together.
#[derive(Clone, Debug)]
pub struct Caches {
    /// The position of each one's input, and of its output.
    pub ports: Vec<(usize, usize)>,
    pub axis: usize,
    /// How many positions an input has, an output has, and a run writes.
    pub past: Dim,
    pub total: Dim,
    pub new: Dim,
    /// Whether data says where a run writes, which may then be within the past. If the output is
    /// longer and shares the input's memory, such a write is left out and reported as out of range.
    pub overwrites: bool,
    input_room: Symbol,
    output_room: Symbol,
    copied: Symbol,
}

impl Caches {
    /// Whether a step copies a past, and so has nothing to do when the caches grow in place.
    pub fn copies_in(&self, step: &Step) -> bool {
        let loops = step.work.regions().iter().flat_map(|region| &region.loops);
        Dim::symbols(loops.map(|each| &each.extent)).contains(&self.copied)
    }

    /// Gives values to the symbols that the plan adds to the module's.
    pub fn bind(&self, sizes: &mut Sizes, [input_room, output_room]: [usize; 2], copied: usize) {
        let symbols = [&self.input_room, &self.output_room, &self.copied];
        for (symbol, value) in symbols.into_iter().zip([input_room, output_room, copied]) {
            sizes.insert(symbol.clone(), value as i64);
        }
    }

    /// How many of an output's first positions are also those of a shorter input.
    fn shared(&self) -> Dim {
        (&self.past - Dim::from(self.copied.clone())) * (&self.total - &self.past).least(1)
    }
}

pub fn has_caches(module: &Module) -> bool {
    !find(module).is_empty()
}

/// The caches among a module's outputs.
pub fn find(module: &Module) -> Vec<Caches> {
    let mut inputs: rustc_hash::FxHashMap<_, _> =
        module.parameters().enumerate().map(|(position, (value, ..))| (value, position)).collect();
    let mut all = Vec::<Caches>::new();
    for (output, &value) in module.outputs().iter().enumerate() {
        let Some((first, axis, new)) = growth(module, value) else { continue };
        let Some(input) = inputs.remove(&first) else { continue };
        let [past, total] = [first, value].map(|it| module.ty(it).shape[axis].clone());
        let overwrites = !matches!(module[value.node].op, Op::Concat { .. });
        let key = (axis, &past, &total, overwrites);
        match all.iter_mut().find(|it| (it.axis, &it.past, &it.total, it.overwrites) == key) {
            Some(alike) => alike.ports.push((input, output)),
            None => {
                let [input_room, output_room, copied] = ["input_room", "output_room", "copied"]
                    .map(|name| Symbol::new(&format!("{name}#cache{}", all.len())));
                let ports = vec![(input, output)];
                all.push(Caches {
                    ports,
                    axis,
                    past,
                    total,
                    new,
                    overwrites,
                    input_room,
                    output_room,
                    copied,
                });
            }
        }
    }
    all
}

/// For a value that could be a cache: its past, its axis, and how many positions a run writes.
fn growth(module: &Module, value: Value) -> Option<(Value, usize, Dim)> {
    let (instruction, shape) = (&module[value.node], &module.ty(value).shape);
    let Op::Concat { axis } = instruction.op else {
        let Insertion { past, axis, updates, .. } = Insertion::of(module, value.node)?;
        return Some((past, axis, module.ty(updates).shape[axis].clone()));
    };
    let (past, length) = (instruction.inputs[0], &module.ty(instruction.inputs[0]).shape[axis]);
    // Room along the last axis would leave rows misaligned.
    (length.constant().is_none() && axis + 1 < shape.len())
        .then(|| (past, axis, &shape[axis] - length))
}

/// Moves the copies of the pasts to the start of a plan: before whatever overwrites a part of one, and
/// where they part no steps that could be joined.
pub fn copy_first(plan: &mut Plan) {
    let is_later = |step: &Step| !plan.caches.iter().any(|set| set.copies_in(step));
    let mut steps = std::mem::take(&mut plan.steps);
    steps.sort_by_cached_key(is_later);
    plan.steps = steps;
}

impl Planner<'_> {
    pub fn adopt_cache(&mut self, value: Value, position: usize, caches: &Caches) {
        let place = self.with_room(value, Home::Input(position), caches.axis, &caches.input_room);
        self.state_mut(value).stored = Some(place);
    }

    /// Takes the place of visiting the instruction that makes the cache.
    pub fn write_cache(&mut self, value: Value, position: usize, caches: &Caches) {
        let (axis, inputs) = (caches.axis, &self.module[value.node].inputs);
        let place = self.with_room(value, Home::Output(position), axis, &caches.output_room);
        if let Some(insertion) = Insertion::of(self.module, value.node) {
            self.copy_past(value, insertion.past, caches, &place);
            self.insert(value, &insertion, &place, caches.shared());
        } else {
            self.copy_past(value, inputs[0], caches, &place);
            let mut start = caches.past.clone();
            for &part in &inputs[1..] {
                let length = &self.module.ty(part).shape[axis];
                self.write(part, &place.narrowed(axis, &start, length));
                start = start + length;
            }
        }
        self.state_mut(value).stored = Some(place);
    }

    /// Copies what a run asks for of the past, and adds the padding that an insertion has after it.
    fn copy_past(&mut self, cache: Value, past: Value, caches: &Caches, place: &Strided) {
        let (axis, copied) = (caches.axis, Dim::from(caches.copied.clone()));
        let (data, dtype) = (self.module[cache.node].inputs[0], self.module.ty(cache).dtype);
        let padding = &self.module.ty(data).shape[axis] - &caches.past;
        let mut shape = place.shape.clone();
        shape[axis] = &copied + &padding;
        let (mut group, mut at) = Group::over(shape.into_iter().map(|size| (size, Role::Row)));
        let loops = group.loops().len();
        if padding != 0 {
            at[axis].offset = &caches.past - copied;
        }
        let mut load = self.strided(past).load(&at, loops, dtype);
        if let (true, &Op::Pad { fill, .. }) = (data != past, &self.module[data.node].op) {
            let guards = vec![Guard { index: at[axis].clone(), bound: caches.past.clone() }];
            load = Load { guards, fill, ..load };
        }
        let value = group.region.push(Expr::Load(load), dtype);
        group.region.stores.push(Store { access: place.access(&at, loops), value });
        let id = self.add_group(group);
        self.credit(id, cache.node);
        self.writers[place.buffer].push(id);
    }

    /// Has the kernel that computes the updates store each at its slot, unless that is `shared`.
    fn insert(&mut self, cache: Value, insertion: &Insertion, place: &Strided, shared: Dim) {
        let &Insertion { axis, updates, slots, .. } = insertion;
        if self.module.ty(updates).elements() == 0 {
            return;
        }
        let (stored_slots, (id, member)) =
            (self.strided(slots), self.compute_apart(updates, updates));
        self.order_after(id, vec![stored_slots.buffer]);
        let group = &mut self.groups[id];
        let (mut at, value) = (group.members[member].at.clone(), group.members[member].expr);
        let (loops, index_type) = (group.loops().len(), self.module.ty(slots).dtype);
        let slot = stored_slots.load(&at[..=axis], loops, index_type);
        let slot = group.region.push(Expr::Load(slot), index_type);
        let lookup = Lookup {
            index: refused_below(&mut group.region, slot, shared),
            bound: place.shape[axis].clone(),
            stride: place.strides[axis].clone(),
            origins: self.module[cache.node].origins.clone(),
        };
        let value = group.region.push(Expr::Moved(value, lookup), self.module.ty(cache).dtype);
        at[axis] = Affine::constant(0, loops);
        group.region.stores.push(Store { access: place.access(&at, loops), value });
        self.credit(id, cache.node);
        self.writers[place.buffer].push(id);
    }

    /// A new buffer in which the value is row-major, but for `room` positions along `axis`.
    fn with_room(&mut self, value: Value, home: Home, axis: usize, room: &Symbol) -> Strided {
        let (buffer, mut shape) =
            (self.add_buffer(value, home), self.module.ty(value).shape.clone());
        let length = std::mem::replace(&mut shape[axis], room.clone().into());
        self.buffers[buffer].elements = Dim::product(&shape);
        Strided::row_major(buffer, &shape).narrowed(axis, &Dim::ZERO, &length)
    }
}

/// The slot, or one that is out of range if it may be among the `first`, as a negative one may.
fn refused_below(region: &mut Region, slot: ExprId, first: Dim) -> ExprId {
    let first = region.push(Expr::Index(Affine::constant(first, region.loops.len())), DType::I64);
    let [zero, outside] =
        [0, i64::MAX].map(|it| region.push(Expr::Constant(Scalar::new(it)), DType::I64));
    let mut apply =
        |op, operands: &[_], dtype| region.push(Expr::Apply(op, operands.into()), dtype);
    let slot = apply(ScalarOp::Cast(DType::I64), &[slot], DType::I64);
    let least = apply(ScalarOp::Max, &[slot, zero], DType::I64);
    let is_refused = apply(ScalarOp::Less, &[least, first], DType::Bool);
    apply(ScalarOp::Select, &[is_refused, outside, slot], DType::I64)
}
