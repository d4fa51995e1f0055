//! Finds and loads a vendor's shared library, wherever its usual installers put it.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

pub use libloading::Library;

use crate::{Error, ErrorKind, Result};

/// Where to look for one library, and what to say if it is nowhere.
pub struct Search {
    /// The library's name in messages.
    pub title: &'static str,
    /// The environment variable that names its file outright.
    pub variable: &'static str,
    /// File names, the most wanted first.
    pub names: &'static [&'static str],
    /// Its folders within Python's site-packages.
    pub wheel_folders: &'static [&'static str],
    /// How to install it.
    pub help: &'static str,
}

impl Search {
    /// The file that the user named, if any.
    pub fn named(&self) -> Option<PathBuf> {
        env::var_os(self.variable).filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    /// Paths to try, in order: files that exist, then bare names for the system's loader.
    pub fn candidates(&self) -> Vec<PathBuf> {
        if let Some(path) = self.named() {
            return vec![path];
        }
        let folders = self.folders();
        let files = self.names.iter().flat_map(|name| folders.iter().map(move |f| f.join(name)));
        files.filter(|file| file.is_file()).chain(self.names.iter().map(PathBuf::from)).collect()
    }

    /// Loads a runtime. Two copies in one process would not share memory, so one that is already
    /// loaded wins; next comes the system's choice, which matches the kernel's driver.
    pub fn load_runtime(&self) -> Result<Library> {
        let by_name = || {
            let resident = self.names.iter().find_map(|name| already_loaded(name));
            resident.or_else(|| self.names.iter().find_map(|name| open(Path::new(name)).ok()))
        };
        match self.named().is_none().then(by_name).flatten() {
            Some(library) => Ok(library),
            None => self.load_first(&self.candidates()).map(|(library, _)| library),
        }
    }

    /// Loads the first of `candidates` that can be loaded.
    pub fn load_first<'a>(&self, candidates: &'a [PathBuf]) -> Result<(Library, &'a Path)> {
        let mut failure = None;
        for path in candidates {
            match open(path) {
                Ok(library) => return Ok((library, path)),
                Err(cause) if path.is_absolute() || self.named().is_some() => {
                    failure.get_or_insert(format!("could not be loaded: {cause}"));
                }
                Err(_) => {}
            }
        }
        let failure = failure.unwrap_or_else(|| format!("({}) was not found", self.names[0]));
        Err(Error::new(ErrorKind::Unavailable, format!("{} {failure}", self.title))
            .help(format!("{}, or set {} to the library's file", self.help, self.variable)))
    }

    fn folders(&self) -> Vec<PathBuf> {
        let prefixes = prefixes();
        let mut folders = paths_in("LD_LIBRARY_PATH");
        for prefix in &prefixes {
            folders.extend(LIBRARY_FOLDERS.iter().map(|folder| prefix.join(folder)));
        }
        let installed = prefixes.iter().flat_map(|prefix| site_packages(prefix));
        for site in paths_in("PYTHONPATH").into_iter().chain(installed) {
            folders.extend(self.wheel_folders.iter().map(|folder| site.join(folder)));
        }
        folders
    }
}

const LIBRARY_FOLDERS: &[&str] = if cfg!(windows) {
    &["bin", "bin/x64", "Library/bin"]
} else {
    &["lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"]
};

/// Roots of installations: those that the environment names, those on `PATH`, then the usual ones.
fn prefixes() -> Vec<PathBuf> {
    let variables =
        ["ROCM_PATH", "HIP_PATH", "CUDA_PATH", "CUDA_HOME", "VIRTUAL_ENV", "CONDA_PREFIX"];
    let named = variables.into_iter().flat_map(paths_in);
    // A virtual environment's Python may be started by its path, without being activated.
    let program = env::args_os().next().map(PathBuf::from).filter(|path| path.is_absolute());
    let bins =
        program.iter().filter_map(|path| Some(path.parent()?.into())).chain(paths_in("PATH"));
    let on_path = bins.filter_map(|bin: PathBuf| bin.parent().map(Path::to_owned));
    let usual = ["/opt/rocm", "/usr/local/cuda", "/opt/cuda", "/usr/local", "/usr"];
    named
        .chain(on_path)
        .chain(usual.map(PathBuf::from))
        .chain(entries_starting(Path::new("/opt"), "rocm-"))
        .chain(dirs::home_dir().map(|home| home.join(".local")))
        .collect()
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let pythons = entries_starting(&prefix.join("lib"), "python3");
    let sites = pythons.iter().flat_map(|p| [p.join("site-packages"), p.join("dist-packages")]);
    sites.chain([prefix.join("Lib/site-packages")]).collect()
}

/// The absolute paths in a variable. Relative ones would load code from the working directory.
fn paths_in(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value).filter(|path| path.is_absolute()).collect()
}

/// The entries of `folder` whose names start with `stem`, the highest version first.
pub fn entries_starting(folder: &Path, stem: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(stem))
        .map(|entry| entry.path())
        .collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

/// Loads one file, or gives the loader's reason.
pub fn open(path: &Path) -> Result<Library, String> {
    // SAFETY: this runs the initialisers of a vendor's library, or of one that the user named.
    unsafe { Library::new(path) }.map_err(|error| match std::error::Error::source(&error) {
        Some(cause) => cause.to_string(),
        None => format!("{}: {error}", path.display()),
    })
}

#[cfg(target_os = "linux")]
fn already_loaded(name: &str) -> Option<Library> {
    use libloading::os::unix;
    const RTLD_NOLOAD: std::ffi::c_int = 4;
    // SAFETY: with RTLD_NOLOAD no code runs.
    unsafe { unix::Library::open(Some(name), unix::RTLD_LAZY | RTLD_NOLOAD) }.ok().map(Into::into)
}

/// Windows prefers a loaded library by itself.
#[cfg(not(target_os = "linux"))]
fn already_loaded(_name: &str) -> Option<Library> {
    None
}

/// Looks up the function `name`.
///
/// # Safety
/// `F` must be the function's pointer type, and the library must never be unloaded.
pub unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: passed on to the caller.
    unsafe { library.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
        Error::new(ErrorKind::Unavailable, format!("the GPU library has no function `{name}`"))
            .help("hipwright needs ROCm 6 or CUDA 12, or later")
    })
}

/// Declares a table of C functions that return a status code.
///
/// A row lists the function's symbol in each library that the table serves; `load` takes the
/// column to use.
macro_rules! entry_points {
    ($(#[$doc:meta])* $table:ident { $($field:ident($($argument:ty),*) = $symbols:expr;)* }) => {
        $(#[$doc])*
        pub(super) struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)*
        }

        impl $table {
            pub(super) fn load(
                library: &'static libloading::Library,
                column: usize,
            ) -> $crate::Result<Self> {
                use $crate::target::gpu::driver::library::function;
                // SAFETY: the rows repeat the vendors' headers, and the library stays loaded.
                unsafe { Ok(Self { $($field: function(library, $symbols[column])?,)* }) }
            }

            /// Each function's first symbol, with the sizes of its arguments.
            #[cfg(test)]
            #[allow(dead_code, reason = "only HIP's tables are checked against headers")]
            pub(super) fn signatures() -> Vec<(&'static str, Vec<usize>)> {
                vec![$(($symbols[0], vec![$(size_of::<$argument>()),*])),*]
            }
        }
    };
}
pub(in crate::target::gpu) use entry_points;

/// Vendor libraries start threads and register exit handlers, so they are never unloaded.
pub fn keep(library: Library) -> &'static Library {
    Box::leak(Box::new(library))
}
