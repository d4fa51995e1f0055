//! Decides how values lie in memory.
//!
//! A value is stored only once something needs it there, and then in the order in which its group
//! walks it. A reader that needs another order gets a second store from the same kernel.

use super::coordinates::{before_view, reshape};
use super::group::{Group, GroupId};
use super::growth::Growth;
use super::inline::SELECTED_PARTS;
use super::planner::Planner;
use super::strided::outermost_first;
use super::{Affine, Buffer, BufferId, Home, Role, Store, Strided};
use crate::ir::{Dim, Op, Value};

/// Beyond this many stores in one kernel, further copies of a value get kernels of their own.
const STORE_LIMIT: usize = 12;

impl Planner<'_> {
    pub fn add_buffer(&mut self, value: Value, home: Home) -> BufferId {
        let ty = self.module.ty(value);
        self.buffers.push(Buffer { dtype: ty.dtype, elements: ty.elements(), home });
        self.writers.push(Vec::new());
        self.buffers.len() - 1
    }

    /// Gives a value a row-major buffer that no region has to fill.
    pub fn adopt(&mut self, value: Value, home: Home) {
        let buffer = self.add_buffer(value, home);
        self.state_mut(value).stored =
            Some(Strided::row_major(buffer, &self.module.ty(value).shape));
    }

    pub fn write_output(&mut self, value: Value, position: usize) {
        let home = self.state(value).stored.as_ref().map(|place| &self.buffers[place.buffer].home);
        if home == Some(&Home::Output(position)) {
            return;
        }
        let buffer = self.add_buffer(value, Home::Output(position));
        let place = Strided::row_major(buffer, &self.module.ty(value).shape);
        self.write(value, &place);
        if !self.module[value.node].op.is_view() {
            self.state_mut(value).stored.get_or_insert(place);
        }
    }

    /// Where a value lies, seen through its views, or else the value that must be stored first.
    pub fn placed(&self, value: Value) -> Result<Strided, Value> {
        if let Some(place) = &self.state(value).stored {
            return Ok(place.clone());
        }
        self.placed_as(value, &self.module.ty(value).shape)
    }

    /// The same for the value reshaped to `shape`, which only splits its axes.
    pub fn placed_as(&self, value: Value, shape: &[Dim]) -> Result<Strided, Value> {
        let (axes, counters) = Group::over(shape.iter().map(|size| (size.clone(), Role::Row)));
        let (mut source, own) = (value, &self.module.ty(value).shape);
        let mut at = match own == shape {
            true => counters.clone(),
            false => reshape(&counters, shape, own, axes.loops()).map_err(|_| value)?,
        };
        let address = loop {
            if let Some(place) = &self.state(source).stored {
                break place.access(&at, axes.loops().len());
            }
            let instruction = &self.module[source.node];
            let &[input] = &instruction.inputs[..] else { return Err(source) };
            at = before_view(&instruction.op, &at, &self.module.ty(input).shape, axes.loops())
                .map_err(|_| source)?;
            source = input;
        };
        let stride = |counter: &Affine| {
            counter
                .strides
                .iter()
                .position(|stride| *stride == 1)
                .map_or(Dim::ZERO, |position| address.at.strides[position].clone())
        };
        let strides = counters.iter().map(stride).collect();
        Ok(Strided {
            buffer: address.buffer,
            shape: shape.to_vec(),
            offset: address.at.offset,
            strides,
        })
    }

    /// Where a value lies, after storing whatever that takes.
    pub fn strided(&mut self, value: Value) -> Strided {
        loop {
            match self.placed(value) {
                Ok(place) => return place,
                Err(needed) => drop(self.keep(needed)),
            }
        }
    }

    /// Gives the value itself a place, which all later readers use.
    pub fn keep(&mut self, value: Value) -> Strided {
        if let Some(place) = &self.state(value).stored {
            return place.clone();
        }
        let instruction = &self.module[value.node];
        let place = match &instruction.op {
            Op::Reshape(_) if let Some(order) = self.order_of_enlarged(value) => {
                self.copy(value, order)
            }
            Op::Reshape(shape) => {
                let source = self.strided(instruction.inputs[0]);
                source
                    .reshaped(shape)
                    .unwrap_or_else(|| self.copy(value, source.order_reshaped(shape)))
            }
            view if view.is_view() => self.strided(value),
            Op::Concat { .. } if self.growths.contains_key(&value.node) => self.grow(value),
            Op::Concat { .. } => {
                let order = self.order_of_largest(&instruction.inputs);
                self.copy(value, order)
            }
            _ => {
                let (id, member) = self.member(value);
                let buffer = self.add_buffer(value, Home::Arena);
                let place = Strided::dense(
                    buffer,
                    &self.module.ty(value).shape,
                    &self.groups[id].natural_order(member),
                );
                self.add_store(id, member, &place);
                place
            }
        };
        self.state_mut(value).stored = Some(place.clone());
        place
    }

    /// The order of the image whose pixels a view repeats along several axes. Keeping the views in
    /// turn would take a kernel for each axis.
    fn order_of_enlarged(&mut self, view: Value) -> Option<Vec<usize>> {
        let (mut source, mut broadcasts) = (view, 0);
        while let op @ (Op::Reshape(_) | Op::Broadcast(_)) = &self.module[source.node].op
            && self.is_pending(source)
        {
            broadcasts += usize::from(matches!(op, Op::Broadcast(_)));
            source = self.module[source.node].inputs[0];
        }
        let is_alike = self.module.ty(source).rank() == self.module.ty(view).rank();
        let order = (broadcasts > 1 && is_alike).then(|| self.order_of_largest(&[source]))?;
        // If no strides undo the reshape, the copy's own kernel may need the view stored first.
        let place = Strided::dense(0, &self.module.ty(view).shape, &order);
        self.place_of_input(view, &place).map(|_| order)
    }

    /// Writes those parts of a concatenation that its host's buffer still lacks.
    fn grow(&mut self, value: Value) -> Strided {
        let Growth { host, axis, ref parts } = self.growths[&value.node];
        let parts = parts.clone();
        if !self.hosts.contains_key(&host) {
            let (order, buffer) =
                (self.order_of_largest(&parts), self.add_buffer(host.into(), Home::Arena));
            let place = Strided::dense(buffer, &self.module.ty(host.into()).shape, &order);
            self.hosts.entry(host).or_insert((place, 0));
        }
        let mut start = Dim::ZERO;
        for (number, &part) in parts.iter().enumerate() {
            let length = &self.module.ty(part).shape[axis];
            let (whole, written) = self.hosts[&host].clone();
            if number == written {
                self.hosts.insert(host, (whole.clone(), written + 1));
                self.write(part, &whole.narrowed(axis, &start, length));
            }
            start = start + length;
        }
        self.hosts[&host].0.narrowed(axis, &Dim::ZERO, &start)
    }

    fn member(&mut self, value: Value) -> (GroupId, usize) {
        if self.is_pending(value) {
            self.place(value);
        }
        self.state(value).member.expect("placing a value makes it a member")
    }

    fn order_of_largest(&mut self, parts: &[Value]) -> Vec<usize> {
        let largest =
            parts.iter().rev().max_by_key(|&&part| self.module.ty(part).elements().estimate());
        let place = self.strided(*largest.expect("a concatenation has parts"));
        let moves = place
            .shape
            .iter()
            .zip(place.strides)
            .map(|(size, stride)| if *size == 1 { Dim::ZERO } else { stride });
        outermost_first(moves)
    }

    /// Whether the kernels that make a concatenation's parts can write them straight into it.
    pub fn is_worth_writing_in_place(&self, parts: &[Value]) -> bool {
        parts.iter().any(|&part| !self.source_groups(part).is_empty())
    }

    /// Whether a concatenation is of several slices of one tensor, which would each take a kernel.
    fn is_read_in_one_kernel(&self, concatenation: Value) -> bool {
        let parts = &self.module[concatenation.node].inputs;
        let sliced = |part: &Value| {
            let instruction = &self.module[part.node];
            matches!(instruction.op, Op::Slice(_)).then(|| instruction.inputs[0])
        };
        (3..=SELECTED_PARTS).contains(&parts.len())
            && !self.is_worth_writing_in_place(parts)
            && sliced(&parts[0]).is_some()
            && parts.iter().all(|part| sliced(part) == sliced(&parts[0]))
    }

    /// The value in a dense buffer of its own, with its axes in `order`.
    pub fn copy(&mut self, value: Value, order: Vec<usize>) -> Strided {
        let key = (value, order);
        if let Some(place) = self.copies.get(&key) {
            return place.clone();
        }
        let buffer = self.add_buffer(value, Home::Arena);
        let place = Strided::dense(buffer, &self.module.ty(value).shape, &key.1);
        self.write(value, &place);
        self.copies.insert(key, place.clone());
        place
    }

    /// The value where `suits` accepts its place, else a row-major copy.
    pub fn strided_or_row_major(
        &mut self,
        value: Value,
        suits: impl Fn(&Self, &Strided) -> bool,
    ) -> Strided {
        let place = self.strided(value);
        if suits(self, &place) { place } else { self.copy(value, (0..place.shape.len()).collect()) }
    }

    /// Fills `place` with the value, from the kernel that computes it where that is possible.
    pub fn write(&mut self, mut value: Value, place: &Strided) {
        if self.module.ty(value).elements() == 0 {
            return;
        }
        let mut place = place.clone();
        while let Some(before) = self.place_of_input(value, &place) {
            (value, place) = (self.module[value.node].inputs[0], before);
        }
        let instruction = &self.module[value.node];
        if self.is_pending(value) {
            match &instruction.op {
                &Op::Concat { axis } if !self.is_read_in_one_kernel(value) => {
                    let mut start = Dim::ZERO;
                    for &part in &instruction.inputs {
                        let length = &self.module.ty(part).shape[axis];
                        self.write(part, &place.narrowed(axis, &start, length));
                        start = start + length;
                    }
                    return;
                }
                view if view.is_view() => {}
                _ => self.place(value),
            }
        }
        let may_store = |planner: &Self, id: GroupId| {
            let region = &planner.groups[id].region;
            region.stores.len() < STORE_LIMIT
                && region.loads().all(|load| load.access.buffer != place.buffer)
        };
        let mut computed = self.state(value).member.filter(|&(id, _)| may_store(self, id));
        // No strides undo this reshape, but its source's loops can be split to follow it.
        if self.is_pending(value) && matches!(instruction.op, Op::Reshape(_)) {
            let source = self.source_groups(value).into_iter().max();
            computed = source
                .and_then(|id| Some((id, self.extend(id, value)?)))
                .filter(|&(id, _)| may_store(self, id));
        }
        let (id, member) = computed.unwrap_or_else(|| self.compute_apart(value, value));
        self.add_store(id, member, &place);
    }

    /// Where a view's input must lie for the view to lie at `place`, if it has the same elements.
    fn place_of_input(&self, view: Value, place: &Strided) -> Option<Strided> {
        let instruction = &self.module[view.node];
        match &instruction.op {
            Op::Permute(axes) => Some(place.unpermuted(axes)),
            Op::Reshape(_) => place.reshaped(&self.module.ty(instruction.inputs[0]).shape),
            _ => None,
        }
    }

    fn add_store(&mut self, id: GroupId, member: usize, place: &Strided) {
        let group = &mut self.groups[id];
        let member = &group.members[member];
        let store =
            Store { access: place.access(&member.at, group.loops().len()), value: member.expr };
        group.region.stores.push(store);
        self.writers[place.buffer].push(id);
    }
}
