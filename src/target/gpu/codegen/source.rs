//! Assembles a kernel's source: device files, the parameter struct, generated text and the entry.

use std::fmt::Display;
use std::sync::Arc;

use super::{Field, Fields, Kernel, PrintSizes, Problem, indent, stored_type};
use crate::Result;
use crate::ir::{Dim, Origins, Sizes};
use crate::plan::BufferId;
use crate::target::gpu::driver::{DeviceAddress, TensorMapLayout, Vendor};

const TYPES: &str = include_str!("../../../../kernels/types.hip");
const NVIDIA: &str = include_str!("../../../../kernels/nvidia.hip");
const AMD: &str = include_str!("../../../../kernels/amd.hip");
const PACK: &str = include_str!("../../../../kernels/pack.hip");
const MATH: &str = include_str!("../../../../kernels/math.hip");
const STAMPS: &str = include_str!("../../../../kernels/stamps.hip");

/// A kernel being written. Methods that add a field give the device expression that reads it,
/// from `const Params& p`.
pub struct Source<'a> {
    pub problem: &'a Problem<'a>,
    files: Vec<&'static str>,
    fields: Fields,
    text: String,
}

/// A kernel's entry point and the shape of its launch.
pub struct Entry {
    /// No device function may have this name.
    pub name: &'static str,
    /// The entry's one statement, such as `pointwise<Body, 256, 4>(p)`.
    pub call: String,
    pub grid: [Dim; 3],
    pub threads: u32,
    /// Blocks that must fit on one multiprocessor, which caps the registers. HIP reads the number
    /// as waves on one SIMD, which is the same for blocks of four waves.
    pub resident_blocks: Option<u32>,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    pub cluster: Option<[u32; 3]>,
}

impl Entry {
    pub fn new(name: &'static str, call: impl Into<String>, blocks: Dim, threads: usize) -> Self {
        Self {
            name,
            call: call.into(),
            grid: [blocks, Dim::ONE, Dim::ONE],
            threads: threads as u32,
            resident_blocks: None,
            shared_bytes: 0,
            cluster: None,
        }
    }
}

impl<'a> Source<'a> {
    /// `files` follow the common ones and `Params`, and come before the generated text.
    pub fn new(problem: &'a Problem<'a>, files: &[&'static str]) -> Self {
        Self { problem, files: files.to_vec(), fields: Fields::default(), text: String::new() }
    }

    /// Adds one more of those files.
    pub fn include(&mut self, file: &'static str) {
        self.files.push(file);
    }

    /// A typed pointer to a buffer that the kernel reads.
    pub fn read(&mut self, buffer: BufferId) -> String {
        self.fields.note_read(buffer);
        self.field(Field::Pointer(buffer))
    }

    pub fn write(&mut self, buffer: BufferId) -> String {
        self.fields.note_write(buffer);
        self.field(Field::Pointer(buffer))
    }

    /// A `TensorMap` of a buffer that the kernel reads. `layout` gets the buffer's address.
    pub fn read_map(
        &mut self,
        buffer: BufferId,
        layout: impl Fn(DeviceAddress, &Sizes) -> Result<TensorMapLayout> + Send + Sync + 'static,
    ) -> String {
        self.fields.note_read(buffer);
        self.field(Field::TensorMap(buffer, Arc::new(layout)))
    }

    /// An `index_t`: a literal if the size is static.
    pub fn size(&mut self, dim: &Dim) -> String {
        match (dim.constant(), self.problem.is_wide) {
            (_, true) => self.wide_size(dim),
            (Some(value), false) => (value as i32).to_string(),
            (None, false) => self.field(Field::I32(dim.clone())),
        }
    }

    /// An `i32` that stays out of the source, so that launches that differ only in it share a compile.
    pub fn argument(&mut self, value: i32) -> String {
        self.field(Field::I32(value.into()))
    }

    /// An `i64`.
    pub fn wide_size(&mut self, dim: &Dim) -> String {
        match dim.constant() {
            Some(i64::MIN) => "i64(1ull << 63)".into(),
            Some(value) => format!("{value}ll"),
            None => self.field(Field::I64(dim.clone())),
        }
    }

    /// See [`Field::Backwards`].
    pub fn backwards(&mut self) -> String {
        self.field(Field::Backwards)
    }

    /// A `Fault`, for `resolve`.
    pub fn fault(&mut self, origins: &Origins) -> String {
        self.field(Field::Fault(origins.clone()))
    }

    /// Adds generated definitions. They are indented here.
    pub fn define(&mut self, text: &str) {
        self.text += &indent(text);
    }

    /// Defines a struct of named `int` constants, by which a skeleton takes its knobs.
    pub fn define_constants(&mut self, name: &str, constants: &[(&str, &dyn Display)]) {
        self.define_with_constants(name, constants, "");
    }

    /// The same, with further members.
    pub fn define_with_constants(
        &mut self,
        name: &str,
        constants: &[(&str, &dyn Display)],
        members: &str,
    ) {
        let constants = constants
            .iter()
            .map(|(name, value)| format!("static constexpr int {name} = {value};\n"));
        self.define(&format!("struct {name} {{\n{}{members}}};", constants.collect::<String>()));
    }

    pub fn finish(mut self, entry: Entry) -> Kernel {
        let stamps = self.field(Field::Stamps);
        let Entry { name, call, grid, threads, resident_blocks, shared_bytes, cluster } = entry;
        let index = if self.problem.is_wide { "long long" } else { "int" };
        let vendor = match self.problem.device.architecture.vendor() {
            Vendor::Amd => AMD,
            Vendor::Nvidia => NVIDIA,
        };
        let mut fields: Vec<_> = self.fields.all.iter().enumerate().collect();
        // Tensor maps go first, as they are the most strictly aligned.
        fields.sort_by_key(|(_, field)| !matches!(field, Field::TensorMap(..)));
        let members: String = (fields.iter())
            .map(|&(number, field)| {
                format!("  {} {};\n", self.type_of(field), name_of(field, number))
            })
            .collect();
        let bounds =
            resident_blocks.map_or(threads.to_string(), |blocks| format!("{threads}, {blocks}"));
        let format = if self.problem.device.math.f8_is_fnuz { "#define F8_IS_FNUZ\n" } else { "" };
        let (files, text) = (self.files.join("\n"), &self.text);
        let source = format!(
            "{format}namespace hipwright {{\n\ntypedef {index} index_t;\ntypedef unsigned {index} uindex_t;\n\n\
             {TYPES}\n{vendor}\n{PACK}\n{MATH}\n{STAMPS}\nstruct Params {{\n{members}}};\n\n{files}\n{text}\
             }}  // namespace hipwright\n\n\
             extern \"C\" __global__ void __launch_bounds__({bounds}) \
             {name}(KERNEL_PARAMETER hipwright::Params p) {{\n  \
             using namespace hipwright;\n  stamp_start({stamps});\n  {call};\n  stamp_end({stamps});\n}}\n"
        );
        self.fields.all = fields.into_iter().map(|(_, field)| field.clone()).collect();
        Kernel { shared_bytes, cluster, ..self.fields.into_kernel(name, source, grid, threads) }
    }

    fn field(&mut self, field: Field) -> String {
        let number = self.fields.number(field);
        format!("p.{}", name_of(&self.fields.all[number], number))
    }

    fn type_of(&self, field: &Field) -> String {
        match field {
            Field::TensorMap(..) => "TensorMap".into(),
            Field::Pointer(buffer) | Field::Words(buffer, _) => {
                let access = if self.fields.writes.contains(buffer) { "" } else { "const " };
                format!("{access}{}*", stored_type(self.problem.buffers[*buffer].dtype))
            }
            Field::Fault(_) => "Fault".into(),
            Field::Stamps => "u64*".into(),
            Field::I64(_) => "i64".into(),
            Field::I32(_) | Field::Backwards => "i32".into(),
            Field::Divisor(_) => "Divisor".into(),
        }
    }
}

impl PrintSizes for Source<'_> {
    fn size(&mut self, dim: &Dim) -> String {
        self.size(dim)
    }

    /// Needs no division instruction, and gives a `uindex_t`.
    fn quotient(&mut self, dividend: &str, by: &Dim) -> String {
        match by.constant() {
            Some(..=1) => format!("uindex_t({dividend})"),
            None if !self.problem.is_wide => {
                format!("(uindex_t({dividend}) / {})", self.field(Field::Divisor(by.clone())))
            }
            _ => format!("(uindex_t({dividend}) / {})", self.size(by)),
        }
    }
}

fn name_of(field: &Field, number: usize) -> String {
    let kind = match field {
        Field::TensorMap(..) => "map",
        Field::Pointer(_) | Field::Words(..) => "buffer",
        Field::Fault(_) => "fault",
        Field::I64(_) | Field::I32(_) => "size",
        Field::Stamps => "stamps",
        Field::Backwards => "backwards",
        Field::Divisor(_) => "divisor",
    };
    format!("{kind}{number}")
}
