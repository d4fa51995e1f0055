//! Saved programs: one file with a model, its options and its kernels. `docs/saved-programs.md`
//! gives the format.

mod container;
mod manifest;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use bytes::Bytes;
use manifest::Manifest;

use crate::exec::Executable;
use crate::ir::Program;
use crate::onnx::{self, ImportOptions};
use crate::target::{CompileOptions, Target};
use crate::{Result, file};

/// All that is needed to make an [`Executable`] again, without the model's files or a compiler.
///
/// ```
/// use hipwright::saved::SavedProgram;
/// use hipwright::target::Target;
///
/// let saved = SavedProgram {
///     model: hipwright::onnx::self_contained("models/example.onnx".as_ref())?,
///     import: Default::default(),
///     target: Some(Target::Cpu),
///     options: Default::default(),
/// };
/// saved.compile()?; // collects the kernels in `options.artifacts`
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("example.hwp");
/// saved.save(&path)?;
/// let executable = SavedProgram::load(&path)?.compile()?;
/// assert_eq!(executable.output_names(), ["probabilities"]);
/// # Ok::<(), hipwright::Error>(())
/// ```
#[derive(Clone)]
pub struct SavedProgram {
    /// An ONNX model without external data.
    pub model: Bytes,
    pub import: ImportOptions,
    /// Absent if the program was saved without being compiled.
    pub target: Option<Target>,
    /// Of these, the precision, offload copy, expected sizes and artifacts are saved.
    pub options: CompileOptions,
}

impl SavedProgram {
    /// Whether a regular file starts as a saved program does. Its name plays no part.
    pub fn is_at(path: &Path) -> bool {
        let mut start = [0; container::MAGIC.len()];
        path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && Self::is_in(&start)
    }

    /// Whether these bytes start as a saved program does.
    pub fn is_in(bytes: &[u8]) -> bool {
        bytes.starts_with(container::MAGIC)
    }

    pub fn load(path: &Path) -> Result<Self> {
        Self::from_bytes(file::read(path)?).map_err(|error| error.at(path.display()))
    }

    pub fn from_bytes(bytes: Bytes) -> Result<Self> {
        let sections = container::read(bytes)?;
        let [manifest, model, artifacts @ ..] = &sections[..] else {
            return Err(container::damaged());
        };
        let manifest: Manifest =
            serde_json::from_slice(manifest).map_err(|_| container::damaged())?;
        let options = manifest.compile_options()?;
        for section in artifacts {
            let (key, value) = section.split_first_chunk().ok_or_else(container::damaged)?;
            options.artifacts.entries().insert(u128::from_le_bytes(*key), value.to_vec());
        }
        let (import, target) = (manifest.import_options(), manifest.target()?);
        Ok(Self { model: model.clone(), import, target, options })
    }

    /// Replaces the file at `path`, or leaves it as it was.
    pub fn save(&self, path: &Path) -> Result<()> {
        file::replace(path, |out| self.write(out))
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let manifest =
            serde_json::to_vec(&Manifest::new(&self.import, self.target, &self.options))?;
        let entries = self.options.artifacts.entries();
        let artifacts: Vec<_> =
            entries.iter().map(|(key, value)| [&key.to_le_bytes()[..], value].concat()).collect();
        let mut sections = vec![&manifest[..], &self.model];
        sections.extend(artifacts.iter().map(Vec::as_slice));
        container::write(out, &sections)
    }

    pub fn program(&self) -> Result<Program> {
        onnx::parse(self.model.clone(), &self.import)
    }

    /// Compiles only the kernels that are not among the artifacts, and adds them.
    pub fn compile(&self) -> Result<Executable> {
        let target = self.target.unwrap_or_else(Target::best);
        Executable::compile_owned(self.program()?, target, &self.options)
    }
}
