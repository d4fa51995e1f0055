//! One graph for runs whose sizes keep changing, as a decoder's do with every token.
//!
//! Only the launches that differ are rewritten, and that mostly happens while the device is busy: after
//! each replay the graph moves on to the sizes that would continue the series.

use std::sync::Arc;

use super::binding::{Binder, Binding, Setting};
use super::call::Call;
use super::driver::{EditableGraph, Stream};
use super::schedule::Schedule;
use crate::Result;

pub struct Follower {
    graph: EditableGraph,
    calls: Vec<Call>,
    pub schedule: Arc<Schedule>,
    /// What the calls are bound to, unless a move has failed halfway.
    bound: Option<Setting>,
    /// That of the last run.
    last: Setting,
}

impl Follower {
    /// Takes over from a run that was launched kernel by kernel.
    pub fn new(binding: Binding, stream: &Stream) -> Result<Self> {
        // SAFETY: nothing runs during a capture.
        let graph = stream.capture_editable(|| unsafe { binding.enqueue(stream) })?;
        let Binding { setting, calls, schedule, .. } = binding;
        Ok(Self { graph, calls, schedule, bound: Some(setting.clone()), last: setting })
    }

    pub fn expects(&self, setting: &Setting) -> bool {
        self.bound.as_ref() == Some(setting)
    }

    /// Says that the arena has moved.
    pub fn unbind(&mut self) {
        self.bound = None;
    }

    /// `schedule` must pick the kernels that the graph has.
    pub fn move_to(&mut self, binder: &Binder, schedule: Arc<Schedule>, to: Setting) -> Result<()> {
        (self.bound, self.schedule) = (None, schedule);
        for (position, call) in binder.calls(&self.schedule, &to)?.enumerate() {
            let call = call?;
            if call.differs_from(&self.calls[position]) {
                call.replace_in(&mut self.graph, position)?;
                self.calls[position] = call;
            }
        }
        self.bound = Some(to);
        Ok(())
    }

    /// Replays the graph, which [`Self::expects`] the setting, and moves it to the likeliest next one.
    ///
    /// # Safety
    /// As for [`Binding::enqueue`].
    pub unsafe fn run(&mut self, binder: &Binder, stream: &Stream, setting: Setting) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { stream.replay(self.graph.graph())? };
        // Buffers are the same each time, or take turns.
        let mut next = std::mem::replace(&mut self.last, setting);
        for (size, now) in next.sizes.values_mut().zip(self.last.sizes.values()) {
            *size = 2 * now - *size;
        }
        let suits = self.schedule.suits(binder.program, &next.sizes, false).unwrap_or(false);
        if suits && !self.expects(&next) {
            // These sizes are a guess, and need not be valid.
            _ = self.move_to(binder, self.schedule.clone(), next);
        }
        Ok(())
    }
}
