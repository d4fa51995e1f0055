//! Tries the matrix instructions before their first use, on cards that we have only emulated.

use super::call::{Addresses, Call};
use super::code::Code;
use super::driver::Device;
use super::families;
use crate::ir::Sizes;
use crate::{ErrorKind, Result};

/// What is wrong with them, as something may be where a card poses as another architecture.
pub fn fault_of_matrix_cores(device: &Device, code: &Code) -> Result<Option<String>> {
    let has_been_run = device.architecture().has_been_run();
    let Some(kernel) = families::core_trial(device.facts()).filter(|_| !has_been_run) else {
        return Ok(None);
    };
    match code.compile([&kernel].into_iter()) {
        Err(error) if error.kind() == ErrorKind::Compile => return Ok(Some(error.to_string())),
        // Without a compiler, only the kernels of a saved program can run.
        Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(None),
        compiled => compiled?,
    }
    let mut verdicts = vec![0; kernel.threads as usize];
    let (stream, buffer) = (device.stream()?, device.allocate(verdicts.len())?);
    stream.fill(buffer.address(), 0, verdicts.len())?;
    let at = Addresses {
        buffer: &|_| buffer.address(),
        fault: &|_| [0; 2],
        stamps: 0,
        backwards: false,
    };
    if let Some(call) = Call::new(&kernel, &code.function(&kernel)?, device, &Sizes::new(), &at)? {
        // SAFETY: the buffer outlives the download.
        unsafe { call.enqueue(&stream)? };
    }
    stream.download(&mut verdicts, buffer.address())?;
    Ok(verdicts.contains(&0).then(|| "they give wrong sums on this GPU".into()))
}
