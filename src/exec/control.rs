//! The instructions that the executor carries out itself, once for all targets.

use super::binding;
use super::context::Run;
use super::schedule::{Driven, Routine, StageId};
use crate::ir::{Instruction, Op, SYMBOL_LIMIT, Sizes, Type};
use crate::target::Argument;
use crate::tensor::Scalar;
use crate::{Error, ErrorKind, Result, Tensor};

impl Run<'_> {
    pub fn drive(
        &mut self,
        id: StageId,
        driven: &Driven,
        mut inputs: Vec<Argument>,
        sizes: &mut Sizes,
    ) -> Result<Vec<Argument>> {
        let Driven { instruction: Instruction { op, types, origins, .. }, routines, next_segment } =
            driven;
        let results = match op {
            Op::CopyToDevice => {
                if let (Argument::Host(tensor), Some(segment)) = (&inputs[0], *next_segment)
                    && self.shared.backend.has_device_memory()
                {
                    inputs[0] =
                        self.timed(id, sizes, |run| run.queue_upload(tensor, (id, 0), segment))?;
                }
                return Ok(inputs);
            }
            Op::CopyToHost if self.request.leaves_on_device(&self.shared.schedule, id) => {
                return Ok(inputs);
            }
            Op::CopyToHost => {
                return Ok(vec![self.timed(id, sizes, |run| run.download(id, &inputs[0]))?]);
            }
            Op::BindSizes(symbols) => {
                let values = self.timed(id, sizes, |run| run.read(&inputs[0]))?;
                for (symbol, &value) in symbols.iter().zip(values.as_slice::<i64>()?) {
                    if !(0..=SYMBOL_LIMIT).contains(&value) {
                        let message =
                            format!("a computed size is {value}, outside 0 to {SYMBOL_LIMIT}");
                        return Err(Error::invalid_input(message).at_nodes(origins));
                    }
                    sizes.insert(symbol.clone(), value);
                }
                return Ok(inputs);
            }
            Op::If { .. } => {
                let branch = usize::from(self.number(&inputs.remove(0))? == 0);
                self.call(&routines[branch], inputs, sizes.clone())?
            }
            &Op::Loop { carried, .. } => {
                self.repeat(id, &routines[0], inputs, carried, &types[carried..], sizes)?
            }
            _ => return Err(Error::internal(format!("`{}` is a target's to run", op.name()))),
        };
        binding::bind(types.iter(), &results, sizes)
            .map_err(|(at, error)| error.at(format!("result {at}")).at_nodes(origins))?;
        Ok(results)
    }

    /// A value on the host, once the work that makes it has ended.
    fn read(&mut self, argument: &Argument) -> Result<Tensor> {
        if argument.is_on_device() {
            self.state.wait()?;
        }
        argument.to_host()
    }

    fn number(&mut self, scalar: &Argument) -> Result<i64> {
        let tensor = self.read(scalar)?;
        match tensor.len() {
            1 => Ok(tensor.get(0).to_i128() as i64),
            _ => Err(Error::invalid_model(format!("a condition is {tensor:?}, not one value"))),
        }
    }

    fn repeat(
        &mut self,
        id: StageId,
        body: &Routine,
        mut inputs: Vec<Argument>,
        carried: usize,
        stacked: &[Type],
        sizes: &Sizes,
    ) -> Result<Vec<Argument>> {
        let limit = self.number(&inputs[0])?;
        // A profile has a time for each step of each iteration.
        let may_queue = self.shared.backend.queues_loops() && !self.state.is_profiling();
        if may_queue
            && limit > 0
            && self.number(&inputs[1])? != 0
            && let Some(results) =
                self.run_counted(id, body, (limit as usize, carried), &mut inputs, sizes.clone())?
        {
            return Ok(results);
        }
        let mut captured = inputs.split_off(2 + carried);
        captured.iter_mut().try_for_each(|value| self.upload(value))?;
        // The condition, then the carried values.
        let mut state = inputs.split_off(1);
        let mut stacks: Vec<_> = stacked.iter().map(|_| Stack::default()).collect();
        let mut iteration = 0;
        while iteration < limit && self.number(&state[0])? != 0 {
            let counter = Tensor::scalar(Scalar::new(iteration)).into();
            let arguments = [counter].into_iter().chain(state).chain(captured.iter().cloned());
            state = self.call(body, arguments.collect(), sizes.clone())?;
            for (stack, item) in stacks.iter_mut().zip(state.split_off(1 + carried)) {
                stack.push(&self.read(&item)?)?;
            }
            iteration += 1;
        }
        let stacks = stacks.into_iter().zip(stacked).map(|(stack, ty)| stack.finish(ty, sizes));
        state.into_iter().skip(1).map(Ok).chain(stacks).collect()
    }
}

/// What a loop's iterations give for one result, gathered on the host.
#[derive(Default)]
struct Stack {
    /// The count, then the items' shape. Empty before the first item.
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Stack {
    fn push(&mut self, item: &Tensor) -> Result<()> {
        if self.shape.is_empty() {
            self.shape = [&[0], item.shape()].concat();
        }
        let (earlier, latest) = (&self.shape[1..], item.shape());
        if earlier != latest {
            let message = format!("a loop cannot stack the shapes {earlier:?} and {latest:?}");
            return Err(Error::invalid_input(message));
        }
        self.bytes.try_reserve(item.bytes().len()).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, "a loop's stacked results do not fit in memory")
        })?;
        self.bytes.extend_from_slice(item.bytes());
        self.shape[0] += 1;
        Ok(())
    }

    fn finish(mut self, ty: &Type, sizes: &Sizes) -> Result<Argument> {
        if self.shape.is_empty() {
            // With no item to show them, sizes that only the body would bind are zero.
            let item = ty.shape.iter().skip(1).map(|dim| dim.evaluate_extent(sizes).unwrap_or(0));
            self.shape = [0].into_iter().chain(item).collect();
        }
        Ok(Tensor::from_bytes(ty.dtype, &self.shape, &self.bytes)?.into())
    }
}
