//! What a kernel that is being written takes as arguments, and which buffers it touches.

use super::{Field, Kernel};
use crate::ir::Dim;
use crate::plan::BufferId;

#[derive(Clone, Default)]
pub struct Fields {
    pub all: Vec<Field>,
    pub reads: Vec<BufferId>,
    pub writes: Vec<BufferId>,
}

impl Fields {
    /// The position of a field, which is added unless an equal one is there.
    pub fn number(&mut self, field: Field) -> usize {
        let known = self.all.iter().position(|other| match (other, &field) {
            (Field::Pointer(a), Field::Pointer(b)) => a == b,
            (Field::Words(a, a_bytes), Field::Words(b, b_bytes)) => (a, a_bytes) == (b, b_bytes),
            (Field::Fault(a), Field::Fault(b)) => a == b,
            (Field::I64(a), Field::I64(b))
            | (Field::I32(a), Field::I32(b))
            | (Field::Divisor(a), Field::Divisor(b)) => a == b,
            _ => false,
        });
        self.all.extend(known.is_none().then_some(field));
        known.unwrap_or(self.all.len() - 1)
    }

    pub fn note_read(&mut self, buffer: BufferId) {
        note(&mut self.reads, buffer);
    }

    pub fn note_write(&mut self, buffer: BufferId) {
        note(&mut self.writes, buffer);
    }

    /// A kernel that takes these fields in order, and needs nothing special of its launch.
    pub fn into_kernel(
        self,
        entry: &'static str,
        source: String,
        grid: [Dim; 3],
        threads: u32,
    ) -> Kernel {
        Kernel {
            entry,
            source: source.into(),
            fields: self.all,
            grid,
            threads,
            shared_bytes: 0,
            cluster: None,
            reads: self.reads,
            writes: self.writes,
            runs_at_load: false,
            is_summary: false,
        }
    }
}

fn note(buffers: &mut Vec<BufferId>, buffer: BufferId) {
    if !buffers.contains(&buffer) {
        buffers.push(buffer);
    }
}
