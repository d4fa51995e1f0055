//! The word through which kernels report a fault.

use super::device::Device;
use crate::ir::Origins;
use crate::target::index_error;
use crate::{Error, ErrorKind, Result};

/// Joins a step's code if the driver cut its loops short. A code alone is an index out of range.
pub const LOOP_CUT: u32 = 1 << 30;

/// The code of these nodes, among all of a program that can have a fault.
pub fn code(faults: &[Origins], origins: &Origins) -> u32 {
    faults.iter().position(|known| known == origins).map_or(0, |position| position as u32 + 1)
}

/// Waits for the device, reports the fault that the word holds, and clears it.
pub fn take(device: &Device, word: &wgpu::Buffer, faults: &[Origins]) -> Result<()> {
    let mut bytes = [0; 4];
    device.read(word, 0, &mut bytes)?;
    let status = u32::from_le_bytes(bytes);
    let Some(position) = (status & !LOOP_CUT).checked_sub(1) else { return Ok(()) };
    device.write(word, &[0; 4])?;
    let origins = &faults[position as usize];
    if status & LOOP_CUT == 0 {
        return Err(index_error(origins));
    }
    let message = format!(
        "a thread needs over 65,535 loop iterations, which {} does not allow",
        device.facts.name
    );
    Err(Error::new(ErrorKind::Unsupported, message).at_nodes(origins).help("use the cpu target"))
}
