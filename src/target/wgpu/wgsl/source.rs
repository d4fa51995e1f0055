//! Assembles a kernel's source: its parameters, its entry, and the items that the entry reaches.

use std::collections::BTreeMap;

use super::View;
use super::library::Gathered;
use crate::ir::{Dim, Origins};
use crate::plan::BufferId;
use crate::target::kernels::{Field, Fields, Kernel, PrintSizes, Problem, indent};
use crate::target::wgpu::facts::Facts;
use crate::target::wgpu::status::LOOP_CUT;
use crate::{Error, Result};

/// A kernel being written.
#[derive(Clone)]
pub struct Source<'a> {
    pub problem: &'a Problem<'a, Facts>,
    fields: Fields,
    text: String,
    constants: BTreeMap<&'static str, usize>,
    /// What each thread does last.
    ending: String,
}

impl<'a> Source<'a> {
    pub fn new(problem: &'a Problem<'a, Facts>, files: &[&str]) -> Self {
        let (fields, text) = (Fields::default(), files.concat());
        Self { problem, fields, text, constants: BTreeMap::new(), ending: String::new() }
    }

    /// The function that reads a buffer in chunks of this many elements.
    pub fn reader(&mut self, buffer: BufferId, elements: usize) -> String {
        self.fields.note_read(buffer);
        format!("read{}", self.view(buffer, elements))
    }

    pub fn writer(&mut self, buffer: BufferId, elements: usize) -> String {
        self.fields.note_write(buffer);
        format!("write{}", self.view(buffer, elements))
    }

    /// An `i32` that stays out of the source, so that launches that differ only in it share a compile.
    pub fn argument(&mut self, value: i32) -> String {
        self.parameter(Field::I32(value.into()))
    }

    /// An i64.
    pub fn wide_size(&mut self, dim: &Dim) -> String {
        match dim.constant() {
            Some(value) => super::literal(crate::tensor::Scalar::new(value)),
            None => {
                let low = self.parameter(Field::I64(dim.clone()));
                format!("vec2<u32>(vec2({low}, {low}_high))")
            }
        }
    }

    /// The code that names these nodes in an error.
    pub fn fault(&mut self, origins: &Origins) -> String {
        self.parameter(Field::Fault(origins.clone()))
    }

    /// Adds items. They are indented here.
    pub fn define(&mut self, text: &str) {
        self.text += &indent(text);
    }

    pub fn define_constants(&mut self, constants: &[(&'static str, usize)]) {
        for &(name, value) in constants {
            self.constants.insert(name, value);
            self.text += &format!("const {name} = {value};\n");
        }
    }

    /// Defines a function for each size.
    pub fn define_sizes(&mut self, sizes: &[(&str, &Dim)]) {
        for (name, dim) in sizes {
            let size = self.size(dim);
            self.text += &format!("fn {name}() -> i32 {{ return {size}; }}\n");
        }
    }

    /// Defines what `across` needs, for `parts` threads whose numbers lie `stride` apart.
    pub fn define_parts(&mut self, parts: usize, stride: usize) {
        let rounds = parts.ilog2() as usize;
        self.define_constants(&[("PARTS", parts), ("PART_BITS", rounds), ("PART_STRIDE", stride)]);
        let subgroups = self.problem.device.subgroup_sizes;
        self.define_constants(&[("SMALLEST_SUBGROUP", subgroups.map_or(1, |[least, _]| least))]);
        let way = if subgroups.is_some() { "subgroup" } else { "memory" };
        self.define(&format!(
            "fn swap(word: u32, distance: i32) -> u32 {{ return swap_through_{way}(word, distance); }}"
        ));
    }

    /// Makes it an error if the driver cuts the kernel's loops short.
    pub fn has_long_loops(&mut self) {
        if self.problem.device.cuts_long_loops {
            let (two, code) = (self.argument(2), self.fault(&Origins::default()));
            self.ending = format!("require_whole_loops({two}, {code} | {LOOP_CUT});\n");
        }
    }

    /// Ends with an entry that calls `function(block)` for each block of threads.
    pub fn finish(
        mut self,
        name: &'static str,
        function: &str,
        blocks: Dim,
        threads: usize,
    ) -> Result<Kernel> {
        self.define_constants(&[("THREADS", threads)]);
        // Blocks are laid out in rows, as each dimension of a grid is short.
        let body = format!(
            "let block = i32(group.y * groups.x + group.x);\nif block >= {} {{ return; }}\n\
             {function}(block);\n{}",
            self.size(&blocks),
            self.ending,
        );
        let gathered =
            Gathered::new(&format!("thread THREADS {body}"), &self.text, &self.constants);
        if gathered.uses("f64") && !self.problem.device.has_f64 {
            let name = &self.problem.device.name;
            return Err(Error::unsupported(format!("{name} has no f64 arithmetic in shaders"))
                .help("convert the model to f32, or use the gpu or cpu target"));
        }
        let entry = indent(&entry(&gathered, &body));
        let source = [directives(&gathered), self.declarations(), gathered.text, entry].join("\n");
        // The views are declared later, but must tell sources apart.
        let views = View::all(&self.fields.all, &self.fields.writes);
        let views =
            views.iter().map(|it| format!(" {}:{}:{}", it.number, it.chunk_bytes, it.is_written));
        let source = format!("// Views:{}\n{source}", views.collect::<String>());
        Ok(self.fields.into_kernel(name, source, [blocks, Dim::ONE, Dim::ONE], threads as u32))
    }

    fn declarations(&self) -> String {
        let (mut members, mut text) = (String::new(), String::new());
        for (number, field) in self.fields.all.iter().enumerate() {
            match field {
                Field::Words(..) => {}
                Field::I64(_) => {
                    members += &format!("field{number}: i32, field{number}_high: i32, ")
                }
                _ => members += &format!("field{number}: i32, "),
            }
        }
        if !members.is_empty() {
            text += &format!("struct Params {{ {members}}}\n");
            text += "@group(0) @binding(0) var<uniform> p: Params;\n";
        }
        if self.fields.all.iter().any(|field| matches!(field, Field::Fault(_))) {
            text += "@group(0) @binding(1) var<storage, read_write> status: atomic<u32>;\n";
        }
        text
    }

    fn view(&mut self, buffer: BufferId, elements: usize) -> usize {
        self.fields
            .number(Field::Words(buffer, elements * self.problem.buffers[buffer].dtype.size()))
    }

    fn parameter(&mut self, field: Field) -> String {
        format!("p.field{}", self.fields.number(field))
    }
}

impl PrintSizes for Source<'_> {
    fn size(&mut self, dim: &Dim) -> String {
        match dim.constant() {
            Some(value) => (value as i32).to_string(),
            None => self.parameter(Field::I32(dim.clone())),
        }
    }

    fn quotient(&mut self, dividend: &str, by: &Dim) -> String {
        match by.constant() {
            Some(..=1) => dividend.into(),
            _ => format!("quotient({dividend}, {})", self.size(by)),
        }
    }
}

fn directives(gathered: &Gathered) -> String {
    let extensions =
        [("f64", "wgpu_f64"), ("Halves", "f16"), ("SumMatrix", "wgpu_cooperative_matrix")];
    let needed = extensions.iter().filter(|(name, _)| gathered.uses(name));
    needed.map(|(_, extension)| format!("enable {extension};\n")).collect()
}

fn entry(gathered: &Gathered, body: &str) -> String {
    let (inputs, numbering) = if gathered.uses("subgroupShuffleXor") || gathered.uses("subgroup") {
        (
            "@builtin(subgroup_id) number: u32, @builtin(subgroup_size) size: u32, \
             @builtin(subgroup_invocation_id) lane: u32",
            "thread = i32(number * size + lane);\n",
        )
    } else {
        ("@builtin(local_invocation_index) number: u32", "thread = i32(number);\n")
    };
    let subgroup = if gathered.uses("subgroup") { "subgroup = i32(number);\n" } else { "" };
    format!(
        "@compute @workgroup_size(THREADS)\n\
         fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>, \
         {inputs}) {{\n{numbering}{subgroup}{body}}}"
    )
}
