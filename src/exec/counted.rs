//! Hands a whole loop to a target that can run it with no wait for the host.

use super::binding;
use super::context::Run;
use super::schedule::{Action, Routine, Slot, StageId};
use crate::ir::{Sizes, Type};
use crate::target::{Argument, Feed, Repetition};
use crate::{DType, Result, Tensor};

/// The slots of a body's parameters. Those of the carried and the captured values follow.
const COUNTER: Slot = 0;
const CONDITION: Slot = 1;

/// A body that is one segment, and never ends its loop.
struct Counted<'a> {
    segment: StageId,
    inputs: &'a [Slot],
    types: &'a [Type],
    /// The segment's output for each carried value, and then for each stack.
    outputs: Vec<usize>,
}

impl<'a> Run<'a> {
    /// Runs `count` iterations, or gives nothing if the loop needs the host. `arguments` are the loop's
    /// own, with the trip limit in place of the counter.
    pub fn run_counted(
        &mut self,
        id: StageId,
        body: &Routine,
        (count, carried): (usize, usize),
        arguments: &mut [Argument],
        mut sizes: Sizes,
    ) -> Result<Option<Vec<Argument>>> {
        let Some(Counted { segment, inputs, types, outputs }) = self.counted(body, carried) else {
            return Ok(None);
        };
        binding::bind(body.parameters.iter().map(|(_, ty)| ty), arguments, &mut sizes)
            .map_err(|(at, error)| error.at(binding::place(&body.parameters[at].0)))?;
        for &stage in &body.stages {
            if let Action::Require(requirements) = &self.shared.schedule.stages[stage].action {
                requirements.check(&sizes)?;
            }
        }
        let shapes: Vec<_> = types.iter().map(|ty| ty.evaluate(&sizes)).collect::<Result<_>>()?;
        let mut firsts = arguments[CONDITION + 1..][..carried].iter().zip(&outputs);
        if firsts.any(|(first, &output)| first.shape() != shapes[output]) {
            return Ok(None);
        }

        let mut feeds = Vec::new();
        for &slot in inputs {
            if slot == COUNTER {
                feeds.push(Feed::Counter);
                continue;
            }
            self.make_dense(&mut arguments[slot])?;
            let first = match &arguments[slot] {
                Argument::Host(tensor) => self.queue_upload(tensor, (id, slot), segment)?,
                on_device => on_device.clone(),
            };
            let first = first.as_device()?.clone();
            feeds.push(match slot.checked_sub(CONDITION + 1).filter(|&at| at < carried) {
                Some(at) => Feed::Carried { first, output: outputs[at] },
                None => Feed::Fixed(first),
            });
        }
        let mut results = Vec::new();
        for (position, &output) in outputs.iter().enumerate() {
            let shape = [&[count][..usize::from(position >= carried)], &shapes[output]].concat();
            results.push(self.pooled_result((id, position), types[output].dtype, &shape)?);
        }
        let bytes =
            |(ty, shape): (&Type, &Vec<usize>)| shape.iter().product::<usize>() * ty.dtype.size();
        let mut lasts: Vec<_> = outputs.into_iter().zip(results.iter().cloned()).collect();
        let stacks = lasts.split_off(carried);
        let output_bytes = types.iter().zip(&shapes).map(bytes).collect();
        let repetition = Repetition { count, feeds, output_bytes, lasts, stacks };
        self.state.runner(segment)?.repeat(&sizes, &repetition)?;
        Ok(Some(results.into_iter().map(Argument::from).collect()))
    }

    fn counted(&self, body: &Routine, carried: usize) -> Option<Counted<'a>> {
        let stages = &self.shared.schedule.stages;
        let mut working =
            body.stages.iter().filter(|&&id| !matches!(stages[id].action, Action::Require(_)));
        let (Some(&segment), None) = (working.next(), working.next()) else { return None };
        let stage = &stages[segment];
        let Action::Segment { compiled, results } = &stage.action else { return None };
        let is_true = |tensor: &Tensor| tensor.dtype() == DType::Bool && tensor.bytes() == [1];
        let (&condition, values) = body.outputs.split_first()?;
        let never_ends = condition == CONDITION
            || body.constants.iter().any(|(slot, tensor)| *slot == condition && is_true(tensor));
        let made = |slot| stage.outputs.iter().position(|output| output == slot);
        let outputs: Vec<_> = values.iter().map(made).collect::<Option<_>>()?;
        // Two carried values of one output would share a first slot.
        let are_distinct = (1..carried).all(|at| !outputs[..at].contains(&outputs[at]));
        let suits = never_ends && are_distinct && compiled.caches().is_empty();
        suits.then_some(Counted { segment, inputs: &stage.inputs, types: results, outputs })
    }
}
