//! How a kernel sees its buffers: as arrays of words, whatever their element type.
//!
//! A buffer that is larger than a binding may be is bound in several pages. So the declarations are
//! kept out of a kernel's source until its sizes are known.

use crate::plan::BufferId;
use crate::target::kernels::{Field, Kernel};

/// A buffer that a kernel moves in chunks of some bytes.
#[derive(Clone, Copy)]
pub struct View {
    /// Its position among the kernel's fields.
    pub number: usize,
    pub buffer: BufferId,
    pub chunk_bytes: usize,
    pub is_written: bool,
}

impl View {
    pub fn all(fields: &[Field], writes: &[BufferId]) -> Vec<Self> {
        let view = |(number, field): (usize, &Field)| match *field {
            Field::Words(buffer, chunk_bytes) => {
                Some(Self { number, buffer, chunk_bytes, is_written: writes.contains(&buffer) })
            }
            _ => None,
        };
        fields.iter().enumerate().filter_map(view).collect()
    }

    fn word(self) -> &'static str {
        match self.chunk_bytes {
            16 => "vec4<u32>",
            8 => "vec2<u32>",
            _ => "u32",
        }
    }

    /// Declares the pages, from binding `first` on, with `read{number}` and `write{number}`. Those
    /// take the position of a chunk, and hold a short one in the low bits of a word.
    fn declare(self, first: usize, pages: usize, page_bytes: usize) -> String {
        let Self { number, chunk_bytes, is_written, .. } = self;
        // Other threads may be writing the rest of a short chunk's word.
        let is_atomic = is_written && chunk_bytes < 4;
        let (word, page_chunks) = (self.word(), page_bytes / chunk_bytes);
        let element = if is_atomic { "atomic<u32>" } else { word };
        let access = if is_written { "read_write" } else { "read" };
        let (mut text, mut reads, mut writes) = (String::new(), String::new(), String::new());
        for page in 0..pages {
            let (array, binding) = (format!("view{number}_{page}"), first + page);
            text += &format!(
                "@group(0) @binding({binding}) var<storage, {access}> {array}: array<{element}>;\n"
            );
            let at = if page == 0 { "at".into() } else { format!("(at - {})", page * page_chunks) };
            let (mut read, mut write) =
                (format!("{array}[{at}]"), format!("{array}[{at}] = bits;"));
            if chunk_bytes < 4 {
                let place = format!("{array}[{at} >> {}]", (4 / chunk_bytes).ilog2());
                let shift = format!("(u32(at) * {} % 32)", 8 * chunk_bytes);
                let mask = (1 << (8 * chunk_bytes)) - 1;
                let whole = if is_atomic { format!("atomicLoad(&{place})") } else { place.clone() };
                read = format!("{whole} >> {shift}");
                write = format!("atomicXor(&{place}, ((({read}) & {mask:#x}) ^ bits) << {shift});");
            }
            let test = match page + 1 < pages {
                true => format!("if at < {} ", (page + 1) * page_chunks),
                false => String::new(),
            };
            reads += &format!("{test}{{ return {read}; }} ");
            writes += &format!("{test}{{ {write} return; }} ");
        }
        text += &format!("fn read{number}(at: i32) -> {word} {{ {reads}}}\n");
        if is_written {
            text += &format!("fn write{number}(at: i32, bits: {word}) {{ {writes}}}\n");
        }
        text
    }
}

/// A kernel's whole source, given the number of pages of each view. The parameters take binding 0,
/// the status word binding 1, and the pages those that follow.
pub fn declare(kernel: &Kernel, pages: &[usize], page_bytes: usize) -> String {
    let (mut text, mut first) = (kernel.source.to_string(), 2);
    for (view, &pages) in View::all(&kernel.fields, &kernel.writes).iter().zip(pages) {
        text += &view.declare(first, pages, page_bytes);
        first += pages;
    }
    text
}
