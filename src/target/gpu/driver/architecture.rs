//! GPU architectures, and what is known of each without a device.

use std::fmt;
use std::str::FromStr;

use super::Launch;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Vendor {
    Amd,
    Nvidia,
}

/// Architectures that run the same kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// gfx900 to gfx90c, and gfx908, whose early matrix cores we do not use.
    Vega,
    /// gfx90a.
    Cdna2,
    /// gfx942.
    Cdna3,
    /// gfx950.
    Cdna4,
    /// gfx10: RDNA 1 and 2, without matrix cores.
    Rdna2,
    /// gfx11.
    Rdna3,
    /// gfx12.
    Rdna4,
    /// NVIDIA before sm_80.
    Turing,
    /// NVIDIA from sm_80 on, Hopper aside: `mma.sync` and `cp.async`.
    Ampere,
    /// sm_90a: `wgmma` and TMA.
    Hopper,
}

/// An instruction set, written `gfx942` or `sm_90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Architecture {
    /// The digits after `gfx`, read as hexadecimal: `Gfx(0x90a)`.
    Gfx(u16),
    /// Ten times the compute capability. `Sm(90)` always means `sm_90a`.
    Sm(u16),
}

const KIB: usize = 1024;

impl Architecture {
    pub fn vendor(self) -> Vendor {
        match self {
            Self::Gfx(_) => Vendor::Amd,
            Self::Sm(_) => Vendor::Nvidia,
        }
    }

    pub fn family(self) -> Family {
        match self {
            Self::Gfx(0x90a) => Family::Cdna2,
            Self::Gfx(0x942) => Family::Cdna3,
            Self::Gfx(0x950) => Family::Cdna4,
            Self::Gfx(..0x1000) => Family::Vega,
            Self::Gfx(0x1100..0x1170) => Family::Rdna3,
            Self::Gfx(0x1200..0x1210) => Family::Rdna4,
            // Also later parts, whose matrix instructions we do not know.
            Self::Gfx(_) => Family::Rdna2,
            Self::Sm(..80) => Family::Turing,
            Self::Sm(90) => Family::Hopper,
            Self::Sm(_) => Family::Ampere,
        }
    }

    /// Whether hipwright's tests have passed on a real card of this kind.
    pub fn has_been_run(self) -> bool {
        self.family() == Family::Hopper
    }

    /// Threads in a wave (NVIDIA's warp).
    pub fn wave_size(self) -> usize {
        if matches!(self, Self::Gfx(..0x1000)) { 64 } else { 32 }
    }

    /// The most shared memory (AMD's LDS) that one block can ask for.
    pub fn shared_bytes_per_block(self) -> usize {
        match self {
            Self::Gfx(0x950) => 160 * KIB,
            Self::Gfx(_) | Self::Sm(75) => 64 * KIB,
            Self::Sm(..70) => 48 * KIB,
            Self::Sm(70..75) => 96 * KIB,
            Self::Sm(80 | 87) => 163 * KIB,
            Self::Sm(90..=110) => 227 * KIB,
            Self::Sm(_) => 99 * KIB,
        }
    }

    /// HIP counts the threads along each axis of a grid in 32 bits.
    pub(super) fn check_launch(self, launch: &Launch) -> Result<()> {
        let mut axes = launch.grid.iter().zip(launch.block);
        if self.vendor() == Vendor::Amd && axes.any(|(n, block)| n.checked_mul(block).is_none()) {
            let message = "HIP cannot launch 2^32 threads or more along one axis";
            return Err(Error::new(ErrorKind::OutOfMemory, message).help("use a smaller batch"));
        }
        Ok(())
    }

    /// Multiprocessors and L2 bytes of a well-known card, to rank kernels when compiling without one.
    pub(super) fn typical_size(self) -> (usize, usize) {
        let (multiprocessors, l2_mib) = match self.family() {
            Family::Vega => (60, 4),
            Family::Cdna2 => (104, 8),
            Family::Cdna3 => (304, 4),
            Family::Cdna4 => (256, 4),
            Family::Rdna2 => (40, 4),
            Family::Rdna3 => (48, 6),
            Family::Rdna4 => (32, 8),
            Family::Turing => (40, 4),
            Family::Ampere => (108, 40),
            Family::Hopper => (132, 50),
        };
        (multiprocessors, l2_mib * KIB * KIB)
    }
}

impl FromStr for Architecture {
    type Err = Error;

    /// Target features (`gfx90a:sramecc+:xnack-`) are dropped: code built without them runs in
    /// either mode.
    fn from_str(text: &str) -> Result<Self> {
        let number = |digits: &str, radix| {
            let plain = digits.starts_with(|first: char| ('1'..='9').contains(&first));
            u16::from_str_radix(digits, radix).ok().filter(|_| plain)
        };
        let name = text.split_once(':').map_or(text, |(name, _features)| name);
        let parsed = match (name.strip_prefix("gfx"), text.strip_prefix("sm_")) {
            (Some(digits), _) => {
                number(digits, 16).filter(|n| (0x900..0x2000).contains(n)).map(Self::Gfx)
            }
            (_, Some(digits)) => number(digits.strip_suffix('a').unwrap_or(digits), 10)
                .filter(|n| (60..200).contains(n))
                .map(Self::Sm),
            _ => None,
        };
        parsed.ok_or_else(|| {
            Error::unsupported(format!("`{text}` is not a supported GPU architecture")).help(
                "name an AMD one from gfx900 on (gfx942, gfx1100) \
                 or an NVIDIA one from sm_60 on (sm_86, sm_90a)",
            )
        })
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gfx(number) => write!(f, "gfx{number:x}"),
            Self::Sm(90) => f.write_str("sm_90a"),
            Self::Sm(number) => write!(f, "sm_{number}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_and_print() {
        for (text, printed, family, wave_size) in [
            ("gfx90a:sramecc+:xnack-", "gfx90a", Family::Cdna2, 64),
            ("gfx90c", "gfx90c", Family::Vega, 64),
            ("gfx942", "gfx942", Family::Cdna3, 64),
            ("gfx1030", "gfx1030", Family::Rdna2, 32),
            ("gfx1151", "gfx1151", Family::Rdna3, 32),
            ("gfx1201", "gfx1201", Family::Rdna4, 32),
            ("sm_90", "sm_90a", Family::Hopper, 32),
            ("sm_120", "sm_120", Family::Ampere, 32),
        ] {
            let architecture: Architecture = text.parse().unwrap();
            assert_eq!(architecture.to_string(), printed);
            assert_eq!((architecture.family(), architecture.wave_size()), (family, wave_size));
        }
    }

    #[test]
    fn other_names_are_refused() {
        for text in ["", "gfx", "gfx803", "gfx+942", "gfx0942", "gfx942 -O0", "sm_35", "h100"] {
            assert!(text.parse::<Architecture>().is_err(), "{text}");
        }
    }
}
