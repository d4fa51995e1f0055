//! The right to use AMX.

/// What runs the instructions.
#[derive(Clone, Copy, Debug)]
pub enum Unit {
    Processor(Permit),
    #[cfg(test)]
    Twin,
}

/// The proof that this process may use AMX.
#[derive(Clone, Copy, Debug)]
pub struct Permit(());

impl Unit {
    pub fn of_processor() -> Option<Self> {
        is_permitted().then_some(Self::Processor(Permit(())))
    }
}

/// Linux saves the tiles only for a process that has asked, and refuses on processors without them.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    std::arch::x86_64::__cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8
        // SAFETY: the request takes no memory.
        && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}
