//! Lets a segment's caches grow in the memory that they came in.

use super::context::Run;
use super::schedule::StageId;
use crate::ir::Sizes;
use crate::target::{Argument, Caches, DeviceTensor};
use crate::{ErrorKind, Result};

/// A cache that has to move gets room for half as much again. A short one gets this many positions
/// more, as far as they fit in this many bytes.
const SPARE_POSITIONS: usize = 256;
const SPARE_BYTES: usize = 4 << 20;

impl Run<'_> {
    /// Whether to try in place the caches for which data says where they are written.
    pub fn may_append(&mut self, arguments: &[Argument]) -> bool {
        // A padded batch stays so until the caller starts again from dense caches.
        self.state.writes_into_pasts &= arguments.iter().any(has_room);
        self.shared.schedule.overwrites_caches
            && !self.state.writes_into_pasts
            && arguments.iter().any(has_room)
    }

    /// Runs the program, and again on copies of the caches if it has to write into their pasts,
    /// which are the caller's. Only the device can tell, so this waits for the first try.
    pub fn call_main(&mut self, arguments: Vec<Argument>) -> Result<Vec<Argument>> {
        let main = &self.shared.schedule.main;
        if self.appends {
            let outcome = self.call(main, arguments.clone(), Sizes::new());
            match self.state.wait().and(outcome) {
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    (self.appends, self.state.writes_into_pasts) = (false, true);
                }
                outcome => return outcome,
            }
        }
        // A failure in work that was queued earlier is the likelier cause.
        self.call(main, arguments, Sizes::new())
            .map_err(|error| self.state.wait().err().unwrap_or(error))
    }

    /// Chooses where a segment's caches go, and adds to `sizes` how they lie. Results that stay
    /// `None` are to be dense, as are those that the caller has a buffer for.
    pub fn place_caches(
        &mut self,
        id: StageId,
        caches: &Caches,
        inputs: &mut [Argument],
        results: &mut [Option<Argument>],
        sizes: &mut Sizes,
    ) -> Result<()> {
        let (axis, ports) = (caches.axis, &caches.ports);
        let past = caches.past.evaluate_extent(sizes)?;
        let total = caches.total.evaluate_extent(sizes)?;
        let capacity = |&(input, _): &(usize, usize)| capacity_along(&inputs[input], axis);
        let shared =
            capacity(&ports[0]).filter(|&it| ports.iter().all(|p| capacity(p) == Some(it)));
        if shared.is_none() {
            ports.iter().try_for_each(|&(input, _)| self.make_dense(&mut inputs[input]))?;
        }
        let held = shared.unwrap_or(past);
        let is_updated = |&(input, output): &(usize, usize)| {
            let buffer = self.request.updated(&self.shared.schedule, (id, output));
            let both = buffer.zip(inputs[input].as_device().ok());
            both.is_some_and(|(a, b)| (a.address(), a.shape()) == (b.address(), b.shape()))
        };
        if total == past && ports.iter().all(is_updated) {
            ports.iter().for_each(|&(input, at)| results[at] = Some(inputs[input].clone()));
            caches.bind(sizes, [held, held], 0);
            return Ok(());
        }
        let only_overwrites = caches.overwrites && total == past;
        let has_buffers = ports.iter().any(|&(_, at)| results[at].is_some());
        if !self.request.grows_caches || only_overwrites || has_buffers {
            caches.bind(sizes, [held, total], past);
            return Ok(());
        }
        let may_share = self.appends || !caches.overwrites;
        let extend = |&(input, _): &(usize, usize)| {
            inputs[input].as_device().ok().filter(|_| may_share)?.extended(total)
        };
        let grown = match ports.iter().map(extend).collect::<Option<Vec<_>>>() {
            Some(extended) => {
                caches.bind(sizes, [held, held], 0);
                extended
            }
            None => {
                let bytes = |&(input, _): &(usize, usize)| position_bytes(&inputs[input], axis);
                let affordable = SPARE_BYTES / ports.iter().map(bytes).fold(1, usize::max);
                let capacity = total.saturating_add(affordable.min(SPARE_POSITIONS).max(total / 2));
                caches.bind(sizes, [held, capacity], past);
                let moved = |&(input, output): &(usize, usize)| {
                    self.roomy_result((id, output), inputs[input].dtype(), axis, capacity)
                };
                ports.iter().map(moved).collect::<Result<_>>()?
            }
        };
        ports.iter().zip(grown).for_each(|(&(_, at), cache)| results[at] = Some(cache.into()));
        Ok(())
    }

    /// Replaces a cache that has spare room by a copy that has none.
    pub fn make_dense(&mut self, argument: &mut Argument) -> Result<()> {
        if has_room(argument) {
            self.state.wait()?;
            *argument = self.shared.backend.dense_copy(argument.as_device()?)?.into();
        }
        Ok(())
    }
}

fn has_room(argument: &Argument) -> bool {
    matches!(argument, Argument::Device(tensor) if tensor.room().is_some())
}

/// How many positions along `axis` a tensor's memory is laid out for, if it is dense otherwise.
fn capacity_along(argument: &Argument, axis: usize) -> Option<usize> {
    match argument.as_device().ok().and_then(DeviceTensor::room) {
        Some(room) => (room.axis == axis).then_some(room.capacity),
        None => Some(argument.shape()[axis]),
    }
}

fn position_bytes(cache: &Argument, axis: usize) -> usize {
    let others = cache.shape().iter().enumerate().filter(|&(other, _)| other != axis);
    others.fold(cache.dtype().size(), |bytes, (_, &size)| bytes.saturating_mul(size))
}
