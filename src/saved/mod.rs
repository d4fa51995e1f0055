//! Saved programs: one file with a model, its options and its kernels. `docs/saved-programs.md`
//! gives the format.

mod container;
mod manifest;

use std::io::{self, Write};
use std::path::Path;

use manifest::Manifest;

use crate::exec::Executable;
use crate::ir::Program;
use crate::onnx::{ImportOptions, ModelFile};
use crate::target::{CompileOptions, Target};
use crate::{Error, Result, file, logging};

/// All that is needed to make an [`Executable`] again, without the model's files or a compiler.
///
/// ```
/// use hipwright::saved::SavedProgram;
/// use hipwright::target::Target;
///
/// let saved = SavedProgram {
///     model: hipwright::onnx::ModelFile::open("models/example.onnx".as_ref())?,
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
    pub model: ModelFile,
    pub import: ImportOptions,
    /// Absent if the program was saved without being compiled.
    pub target: Option<Target>,
    /// Of these, the precision, offload copy, expected sizes and artifacts are saved.
    pub options: CompileOptions,
}

impl SavedProgram {
    pub fn load(path: &Path) -> Result<Self> {
        let other = || Error::invalid_model("this is not a program that hipwright saved");
        let found = Self::within(&ModelFile::open(path)?).and_then(|found| found.ok_or_else(other));
        found.map_err(|error| error.at(path.display()))
    }

    /// The saved program that a file turns out to hold, whatever its name. Nothing if it does not
    /// start as one.
    pub fn within(file: &ModelFile) -> Result<Option<Self>> {
        let bytes = file.contents.read()?;
        if !bytes.starts_with(container::MAGIC) {
            return Ok(None);
        }
        let sections = logging::timed("checking the file", || container::read(bytes.clone()))?;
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
        let (import, target) = (manifest.import_options()?, manifest.target()?);
        let model = file.contents.clone().part(&bytes, model).into();
        Ok(Some(Self { model, import, target, options }))
    }

    /// Replaces the file at `path`, or leaves it as it was.
    pub fn save(&self, path: &Path) -> Result<()> {
        let model = self.model.self_contained()?;
        file::replace(path, |out| self.write(&model, out))
    }

    /// What [`Self::save`] would write.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let written = self.write(&self.model.self_contained()?, &mut bytes);
        written.map(|()| bytes).map_err(|cause| Error::internal(cause.to_string()))
    }

    fn write(&self, model: &[u8], out: &mut dyn Write) -> io::Result<()> {
        let manifest =
            serde_json::to_vec(&Manifest::new(&self.import, self.target, &self.options))?;
        let entries = self.options.artifacts.entries();
        let artifacts: Vec<_> =
            entries.iter().map(|(key, value)| [&key.to_le_bytes()[..], value].concat()).collect();
        let mut sections = vec![&manifest[..], model];
        sections.extend(artifacts.iter().map(Vec::as_slice));
        container::write(out, &sections)
    }

    pub fn program(&self) -> Result<Program> {
        self.model.import(&self.import)
    }

    /// Compiles only the kernels that are not among the artifacts, and adds them.
    pub fn compile(&self) -> Result<Executable> {
        let target = self.target.unwrap_or_else(Target::best);
        Executable::compile_owned(self.program()?, target, &self.options)
    }
}
