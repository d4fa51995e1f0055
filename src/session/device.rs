//! A run on the caller's device buffers, in order with the caller's streams.

use std::borrow::Cow;

use super::RunOptions;
use crate::exec::{Call, Context, ParameterMap};
use crate::target::gpu::interop::{ALIGNMENT, Exchange};
use crate::target::{Argument, DeviceTensor, NativeStream};
use crate::{Error, Result};

/// Queues a run, which the caller's stream then follows. Without one, wait for the context.
pub(super) fn run(
    exchange: &Exchange,
    context: &mut Context,
    arguments: &ParameterMap,
    options: &RunOptions,
) -> Result<Vec<Argument>> {
    if options.outputs.iter().flatten().any(|buffer| buffer.room().is_some()) {
        return Err(Error::invalid_input("a cache with spare room cannot be an output's buffer"));
    }
    let source = options.stream.unwrap_or(exchange.stream());
    exchange.order(exchange.stream(), source)?;
    let mut aligned = Cow::Borrowed(arguments);
    for (name, argument) in arguments {
        if let Argument::Device(tensor) = argument
            && !is_aligned(tensor)
        {
            let copy = exchange.allocate(tensor.dtype(), tensor.shape())?;
            exchange.copy(source, tensor, &copy)?;
            aligned.to_mut().insert(name.clone(), copy.into());
        }
    }
    let gate = |own: Option<NativeStream>| match own {
        Some(own) => exchange.order(source, own),
        None => exchange.wait_for(source),
    };
    let results_on_device = options.results_on_device || !options.outputs.is_empty();
    let stay = results_on_device || !context.executable().is_offload_copy_set();
    let call = Call {
        gate: Some(&gate),
        results_on_device,
        results_on_host: &options.results_on_host,
        grows_caches: options.grows_caches && stay,
        destinations: &overlapping(0, &options.outputs, arguments),
        updated: &overlapping(1, &options.outputs, arguments),
        place: None,
    };
    let mut results = context.enqueue_call(&aligned, call)?;
    let own = context.stream().unwrap_or(source);
    let delivered = deliver(exchange, own, &mut results, &options.outputs);
    match options.stream {
        Some(stream) => exchange.order(own, stream)?,
        None if own == source => exchange.wait_for(source)?,
        None => {}
    }
    delivered.map(|()| results)
}

fn is_aligned(tensor: &DeviceTensor) -> bool {
    tensor.address().is_multiple_of(ALIGNMENT)
}

fn overlap(a: &DeviceTensor, b: &DeviceTensor) -> bool {
    a.address() < b.address() + b.bytes() as u64 && b.address() < a.address() + a.bytes() as u64
}

/// The outputs' buffers that overlap `others` other buffers of the run. Kernels may not write one that
/// the run also reads, unless it is a cache.
fn overlapping(
    others: usize,
    outputs: &[Option<DeviceTensor>],
    arguments: &ParameterMap,
) -> Vec<Option<DeviceTensor>> {
    let inputs = arguments.values().filter_map(|argument| argument.as_device().ok());
    let span = |it: &DeviceTensor| it.address()..it.address() + it.bytes() as u64;
    let all: Vec<_> = inputs.chain(outputs.iter().flatten()).map(span).collect();
    let suits = |it: &&DeviceTensor| {
        let own = span(it);
        let met = all.iter().filter(|other| other.start < own.end && own.start < other.end);
        is_aligned(it) && met.count() == others + 1
    };
    outputs.iter().map(|buffer| buffer.as_ref().filter(suits).cloned()).collect()
}

/// Copies each result that is not yet in the caller's buffer there.
fn deliver(
    exchange: &Exchange,
    stream: NativeStream,
    results: &mut [Argument],
    outputs: &[Option<DeviceTensor>],
) -> Result<()> {
    let mut copies = Vec::new();
    for (position, buffer) in outputs.iter().enumerate() {
        let Some(buffer) = buffer else { continue };
        let absent = || Error::invalid_input(format!("the program has no output {position}"));
        let result = results.get(position).ok_or_else(absent)?.as_device()?;
        if (result.dtype(), result.shape()) != (buffer.dtype(), buffer.shape()) {
            return Err(Error::invalid_input(format!(
                "output {position} is {} {:?}, but its buffer is {} {:?}",
                result.dtype(),
                result.shape(),
                buffer.dtype(),
                buffer.shape()
            )));
        }
        if result.address() != buffer.address() {
            copies.push((position, buffer));
        }
    }
    // An input that the model passes through may lie in a buffer that is about to be overwritten.
    for (position, result) in results.iter_mut().enumerate() {
        let is_copied = copies.iter().any(|&(at, _)| at == position);
        let stays = outputs.get(position).is_some_and(Option::is_some) && !is_copied;
        if let Argument::Device(tensor) = result
            && !stays
            && copies.iter().any(|(_, buffer)| overlap(tensor, buffer))
        {
            let rescued = exchange.allocate(tensor.dtype(), tensor.shape())?;
            exchange.copy(stream, tensor, &rescued)?;
            *tensor = rescued;
        }
    }
    for (position, buffer) in copies {
        exchange.copy(stream, results[position].as_device()?, buffer)?;
        results[position] = buffer.clone().into();
    }
    Ok(())
}
