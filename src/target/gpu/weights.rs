//! Puts a program's constants on the device, and runs the kernels that repack them.

use super::call::{ALIGNMENT, Addresses, Call};
use super::code::Code;
use super::driver::{Device, DeviceBuffer};
use crate::Result;
use crate::ir::Sizes;
use crate::plan::{Arena, BufferId};
use crate::target::kernels::linker::Preparation;
use crate::target::kernels::steps::{Buffer, Place, Step};

/// Gives the one allocation that holds the constants which steps read, and sets their places.
/// Those that only preparations read pass through a block of memory that is freed afterwards.
pub fn load(
    device: &Device,
    code: &Code,
    buffers: &mut [Buffer],
    steps: &[Step],
    preparations: &[Preparation],
) -> Result<DeviceBuffer> {
    let sizes = Sizes::new();
    let mut is_kept = vec![false; buffers.len()];
    for variant in steps.iter().flat_map(|step| &step.variants) {
        let reads = variant.kernels.iter().flat_map(|linked| &linked.kernel.reads);
        reads.for_each(|&id| is_kept[variant.buffers[id]] = true);
    }
    let lengths = |kept: bool| {
        let length = |(buffer, &is_kept): (&Buffer, &bool)| match buffer.place {
            Place::Pending(_) if is_kept == kept => buffer.bytes.evaluate_extent(&sizes),
            _ => Ok(0),
        };
        buffers.iter().zip(&is_kept).map(length).collect::<Result<Vec<_>>>()
    };
    let touched: Vec<_> = preparations.iter().map(Preparation::touched).collect();
    let everything: Vec<_> = (0..buffers.len()).filter(|&id| is_kept[id]).collect();
    let kept = Arena::from_uses(&lengths(true)?, std::slice::from_ref(&everything), ALIGNMENT)?;
    let passing = Arena::from_uses(&lengths(false)?, &touched, ALIGNMENT)?;
    let (weights, workspace) = (device.allocate(kept.bytes)?, device.allocate(passing.bytes)?);
    let address = |id: BufferId| match is_kept[id] {
        true => weights.address() + kept.offsets[id] as u64,
        false => workspace.address() + passing.offsets[id] as u64,
    };

    let stream = device.stream()?;
    let mut upload = |ids: &[BufferId]| {
        ids.iter().try_for_each(|&id| {
            let Place::Pending(tensor) = &buffers[id].place else { return Ok(()) };
            tensor.iter().try_for_each(|tensor| stream.upload(address(id), tensor.bytes()))?;
            buffers[id].place =
                if is_kept[id] { Place::Loaded(address(id)) } else { Place::Pending(None) };
            Ok::<_, crate::Error>(())
        })
    };
    for (Preparation { kernel, buffers }, touched) in preparations.iter().zip(&touched) {
        upload(touched)?;
        let at = Addresses {
            buffer: &|id| address(buffers[id]),
            fault: &|_| [0, 0],
            stamps: 0,
            backwards: false,
        };
        if let Some(call) = Call::new(kernel, &code.function(kernel)?, device, &sizes, &at)? {
            // SAFETY: freeing either allocation waits for the device.
            unsafe { call.enqueue(&stream)? };
        }
    }
    upload(&everything)?;
    stream.synchronize()?;
    Ok(weights)
}
