//! hipRTC and NVRTC, whose interfaces differ only in their names.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{env, fmt, ptr};

use super::{CodeObject, Outcome};
use crate::target::gpu::driver::library::{self, Library, Search, entry_points};
use crate::target::gpu::driver::{Architecture, Vendor};
use crate::{Error, ErrorKind, Result};

const HIPRTC: Search = Search {
    title: "AMD's kernel compiler, hipRTC",
    variable: "HIPWRIGHT_HIPRTC_LIBRARY",
    names: if cfg!(windows) {
        &[
            "hiprtc0702.dll",
            "hiprtc0701.dll",
            "hiprtc0700.dll",
            "hiprtc0604.dll",
            "hiprtc0602.dll",
            "hiprtc0601.dll",
        ]
    } else {
        &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"]
    },
    wheel_folders: &["_rocm_sdk_core/lib", "_rocm_sdk_core/bin", "torch/lib"],
    help: "install ROCm 6 or later, or conda-forge's `hip-runtime-amd` and `rocm-device-libs`",
};

const NVRTC: Search = Search {
    title: "NVIDIA's kernel compiler, NVRTC",
    variable: "HIPWRIGHT_NVRTC_LIBRARY",
    names: if cfg!(windows) {
        &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
    } else {
        &["libnvrtc.so.13", "libnvrtc.so.12"]
    },
    wheel_folders: &[
        "nvidia/cu13/lib",
        "nvidia/cuda_nvrtc/lib",
        "nvidia/cuda_nvrtc/bin",
        "torch/lib",
    ],
    help: "run `pip install nvidia-cuda-nvrtc` (`nvidia-cuda-nvrtc-cu12` for a driver before 580 \
           or a card before Turing)",
};

/// Where to find a compiler for `architecture` whose code a driver of this major version loads.
pub(super) fn search(architecture: Architecture, driver_major: Option<u32>) -> Search {
    match architecture {
        Architecture::Gfx(_) if driver_major == Some(6) => {
            Search { names: &HIPRTC.names[if cfg!(windows) { 3 } else { 1 }..], ..HIPRTC }
        }
        Architecture::Gfx(_) => HIPRTC,
        Architecture::Sm(number) if number < 75 || driver_major.is_some_and(|major| major < 13) => {
            Search { names: &NVRTC.names[1..], ..NVRTC }
        }
        Architecture::Sm(_) => NVRTC,
    }
}

/// The options that decide the code and the log.
pub(super) fn options(architecture: Architecture) -> Vec<String> {
    let (target, others): (_, &[_]) = match architecture.vendor() {
        Vendor::Amd => ("--offload-arch", &["-O3", "-Rpass-analysis=kernel-resource-usage"]),
        Vendor::Nvidia => (
            "--gpu-architecture",
            &["--ptxas-options=-v", "-default-device", "--diag-suppress=177"],
        ),
    };
    let first = [format!("{target}={architecture}"), "-std=c++17".into()];
    first.into_iter().chain(others.iter().map(|&option| option.into())).collect()
}

type Program = *mut c_void;

entry_points! {
    RtcCalls {
        version(*mut c_int, *mut c_int) = ["hiprtcVersion", "nvrtcVersion"];
        create(
            *mut Program, *const c_char, *const c_char, c_int, *const *const c_char,
            *const *const c_char
        ) = ["hiprtcCreateProgram", "nvrtcCreateProgram"];
        destroy(*mut Program) = ["hiprtcDestroyProgram", "nvrtcDestroyProgram"];
        compile(Program, c_int, *const *const c_char) =
            ["hiprtcCompileProgram", "nvrtcCompileProgram"];
        log_size(Program, *mut usize) = ["hiprtcGetProgramLogSize", "nvrtcGetProgramLogSize"];
        log(Program, *mut u8) = ["hiprtcGetProgramLog", "nvrtcGetProgramLog"];
        image_size(Program, *mut usize) = ["hiprtcGetCodeSize", "nvrtcGetCUBINSize"];
        image(Program, *mut u8) = ["hiprtcGetCode", "nvrtcGetCUBIN"];
    }
}

entry_points! {
    /// The part of AMD's code object manager, which hipRTC is built on, that lists architectures.
    ComgrCalls {
        isa_count(*mut usize) = ["amd_comgr_get_isa_count"];
        isa_name(usize, *mut *const c_char) = ["amd_comgr_get_isa_name"];
    }
}

/// A loaded compiler library, set up for one architecture.
pub(super) struct Rtc {
    pub(super) architecture: Architecture,
    pub(super) path: PathBuf,
    calls: RtcCalls,
    version: (c_int, c_int),
    options: Vec<CString>,
}

impl Rtc {
    pub(super) fn new(architecture: Architecture, library: Library, path: &Path) -> Result<Self> {
        let vendor = architecture.vendor();
        let calls = RtcCalls::load(library::keep(library), usize::from(vendor == Vendor::Nvidia))?;
        let mut version = (0, 0);
        // SAFETY: writes two integers.
        unsafe { (calls.version)(&mut version.0, &mut version.1) };

        let mut options = options(architecture);
        match vendor {
            Vendor::Amd => refuse_unknown(architecture, path)?,
            Vendor::Nvidia => {
                // NVRTC opens its builtins by name, which works only if they are loaded or on the path.
                let stem = if cfg!(windows) { "nvrtc-builtins64" } else { "libnvrtc-builtins.so." };
                load_beside(path, stem).for_each(drop);
                // Both only save time: fewer built-in declarations to parse, and no start of the
                // driver for a cache of NVRTC's own.
                options.extend((version >= (12, 4)).then(|| "--minimal".into()));
                options.extend((version >= (12, 9)).then(|| "--no-cache".into()));
            }
        }
        let options = options.into_iter().flat_map(CString::new).collect();
        Ok(Self { architecture, path: path.into(), calls, version, options })
    }

    pub(super) fn compile(&self, text: &str) -> Outcome {
        let text = CString::new(text).map_err(|_| "the source holds a NUL")?;
        let options: Vec<_> = self.options.iter().map(|option| option.as_ptr()).collect();
        let (calls, mut program) = (&self.calls, ptr::null_mut());
        // SAFETY: the strings outlive the program, and each buffer has the size that the library
        // asked for.
        unsafe {
            let name = c"kernel.hip".as_ptr();
            let status =
                (calls.create)(&mut program, text.as_ptr(), name, 0, ptr::null(), ptr::null());
            if status != 0 {
                return Err(format!("no program could be created (error {status})"));
            }
            let status = (calls.compile)(program, options.len() as c_int, options.as_ptr());
            let fetch =
                |size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
                 contents: unsafe extern "C" fn(Program, *mut u8) -> c_int| {
                    let mut bytes = 0;
                    (size(program, &mut bytes) == 0 && bytes > 0).then_some(())?;
                    let mut buffer = vec![0; bytes];
                    (contents(program, buffer.as_mut_ptr()) == 0).then_some(buffer)
                };
            let log = fetch(calls.log_size, calls.log).unwrap_or_default();
            let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
            let image = (status == 0).then(|| fetch(calls.image_size, calls.image)).flatten();
            (calls.destroy)(&mut program);
            match image {
                Some(image) => Ok(CodeObject { image, log }),
                None => Err(log),
            }
        }
    }

    /// The error for a source that did not compile.
    pub(super) fn rejection(&self, log: &str) -> Error {
        const MOST_LINES: usize = 40;
        let lines: Vec<_> = log.lines().take(MOST_LINES).collect();
        let message = format!("{self} failed for {}\n{}", self.architecture, lines.join("\n"));
        let help = if self.architecture.vendor() == Vendor::Amd && tempfile::tempdir().is_err() {
            format!(
                "hipRTC cannot write in {}: set TMPDIR to a writable folder",
                env::temp_dir().display()
            )
        } else if log.contains("--gpu-architecture") {
            format!("install a version of NVRTC that knows {}", self.architecture)
        } else {
            "please report this, with the source that `--dump-kernels DIR` writes".into()
        };
        Error::new(ErrorKind::Compile, message.trim_end()).help(help)
    }
}

impl fmt::Display for Rtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (path, (major, minor)) = (self.path.display(), self.version);
        match self.architecture.vendor() {
            // hipRTC reports the version of the interface that it copies, not its own.
            Vendor::Amd => write!(f, "hipRTC ({path})"),
            Vendor::Nvidia => write!(f, "NVRTC {major}.{minor} ({path})"),
        }
    }
}

/// Loads the libraries in the folder of `path` whose names start with `stem`.
fn load_beside(path: &Path, stem: &str) -> impl Iterator<Item = &'static Library> {
    let files = path.parent().map(|folder| library::entries_starting(folder, stem));
    files.into_iter().flatten().flat_map(|file| library::open(&file)).map(library::keep)
}

/// hipRTC crashes on an architecture that its code object manager does not list.
fn refuse_unknown(architecture: Architecture, hiprtc: &Path) -> Result<()> {
    let stem = if cfg!(windows) { "amd_comgr" } else { "libamd_comgr.so" };
    let by_name = ["libamd_comgr.so.3", "libamd_comgr.so.2"].into_iter();
    let by_name = by_name.flat_map(|name| library::open(Path::new(name))).map(library::keep);
    let Some(comgr) = load_beside(hiprtc, stem).chain(by_name).next() else {
        let message =
            format!("{} needs the library `amd_comgr`, which was not found", hiprtc.display());
        return Err(Error::new(ErrorKind::Unavailable, message).help(HIPRTC.help));
    };
    let (calls, mut count) = (ComgrCalls::load(comgr, 0)?, 0);
    let wanted = format!("amdgcn-amd-amdhsa--{architecture}");
    // SAFETY: the calls write a count, and the address of a static C string.
    let known = unsafe {
        (calls.isa_count)(&mut count);
        (0..count).any(|index| {
            let mut name = ptr::null();
            (calls.isa_name)(index, &mut name) == 0
                && CStr::from_ptr(name).to_bytes() == wanted.as_bytes()
        })
    };
    if known {
        return Ok(());
    }
    let message = format!("hipRTC ({}) does not know {architecture}", hiprtc.display());
    Err(Error::new(ErrorKind::Unavailable, message).help("check the name, or install a newer ROCm"))
}
