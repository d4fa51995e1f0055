//! Spare room in a device tensor, into which a cache grows without being copied.

use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Memory that is laid out for more positions along one axis than the tensors in it have.
///
/// Those tensors share their first positions. Only the longest that anyone holds may be extended,
/// so no tensor changes when a caller goes on twice from the same one.
pub struct Room {
    pub axis: usize,
    /// How many positions fit.
    pub capacity: usize,
    /// The shapes of the tensors, the longest last. A shape lives as long as its tensor does.
    tenants: Mutex<Vec<Weak<[usize]>>>,
}

impl Room {
    pub(super) fn new(axis: usize, capacity: usize, first: &Arc<[usize]>) -> Self {
        Self { axis, capacity, tenants: vec![Arc::downgrade(first)].into() }
    }

    /// Reserves the positions from `length` to the end of `longer`, if they are there and free.
    pub(super) fn claim(&self, length: usize, longer: &Arc<[usize]>) -> bool {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        while tenants.pop_if(|shape| shape.strong_count() == 0).is_some() {}
        let taken = tenants.last().and_then(Weak::upgrade).map_or(0, |shape| shape[self.axis]);
        let is_free = taken <= length && longer[self.axis] <= self.capacity;
        tenants.extend(is_free.then(|| Arc::downgrade(longer)));
        is_free
    }
}
