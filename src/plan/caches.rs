//! Caches: outputs that extend an input along one axis, as a decoder's keys and values do.
//!
//! Both lie in memory with room for more positions than they have. A run says how much room, and how
//! many positions to copy: none, if the output shares the input's memory.

use std::collections::BTreeSet;

use super::group::Group;
use super::planner::Planner;
use super::{Expr, Home, Plan, Role, Step, Store, Strided};
use crate::ir::{Dim, Module, Op, Sizes, Symbol, Value};

/// Caches that have the same lengths, and so grow together.
#[derive(Clone, Debug)]
pub struct Caches {
    /// The position of each one's input, and of its output.
    pub ports: Vec<(usize, usize)>,
    pub axis: usize,
    /// How many positions an input has, and how many a run writes.
    pub past: Dim,
    pub new: Dim,
    input_room: Symbol,
    output_room: Symbol,
    copied: Symbol,
}

impl Caches {
    /// Whether a step copies a past, and so has nothing to do when the caches grow in place.
    pub fn copies_in(&self, step: &Step) -> bool {
        let mut symbols = BTreeSet::new();
        let loops = step.work.regions().iter().flat_map(|region| &region.loops);
        loops.for_each(|each| each.extent.collect_symbols(&mut symbols));
        symbols.contains(&self.copied)
    }

    /// Gives values to the symbols that the plan adds to the module's.
    pub fn bind(&self, sizes: &mut Sizes, [input_room, output_room]: [usize; 2], copied: usize) {
        let symbols = [&self.input_room, &self.output_room, &self.copied];
        for (symbol, value) in symbols.into_iter().zip([input_room, output_room, copied]) {
            sizes.insert(symbol.clone(), value as i64);
        }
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
        let instruction = &module[value.node];
        let Op::Concat { axis } = instruction.op else { continue };
        let (first, shape) = (instruction.inputs[0], &module.ty(value).shape);
        let past = module.ty(first).shape[axis].clone();
        // Room along the last axis would leave rows misaligned.
        if past.constant().is_some() || axis + 1 == shape.len() {
            continue;
        }
        let Some(input) = inputs.remove(&first) else { continue };
        let new = &shape[axis] - &past;
        match all.iter_mut().find(|it| (it.axis, &it.past, &it.new) == (axis, &past, &new)) {
            Some(alike) => alike.ports.push((input, output)),
            None => {
                let [input_room, output_room, copied] = ["input_room", "output_room", "copied"]
                    .map(|name| Symbol::new(&format!("{name}#cache{}", all.len())));
                let ports = vec![(input, output)];
                all.push(Caches { ports, axis, past, new, input_room, output_room, copied });
            }
        }
    }
    all
}

/// Moves the copies of the pasts to the start of a plan, where they part no steps that could be joined.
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

    pub fn write_cache(&mut self, value: Value, position: usize, caches: &Caches) {
        let (axis, parts) = (caches.axis, &self.module[value.node].inputs);
        let place = self.with_room(value, Home::Output(position), axis, &caches.output_room);
        let copied = place.narrowed(axis, &Dim::ZERO, &caches.copied.clone().into());
        self.copy_past(value, &copied);
        let mut start = caches.past.clone();
        for &part in &parts[1..] {
            let length = &self.module.ty(part).shape[axis];
            self.write(part, &place.narrowed(axis, &start, length));
            start = start + length;
        }
        self.state_mut(value).stored.get_or_insert(place);
    }

    /// Fills `place` from the start of a cache's input.
    fn copy_past(&mut self, cache: Value, place: &Strided) {
        let (past, dtype) =
            (self.strided(self.module[cache.node].inputs[0]), self.module.ty(cache).dtype);
        let (mut group, at) = Group::over(place.shape.iter().map(|size| (size.clone(), Role::Row)));
        let loops = group.loops().len();
        let value = group.region.push(Expr::Load(past.load(&at, loops, dtype)), dtype);
        group.region.stores.push(Store { access: place.access(&at, loops), value });
        let id = self.add_group(group);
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
