//! Binds kernels to buffers and sizes, and queues or times them.

use std::time::Duration;

use wgpu::{BindGroupEntry, Buffer, BufferUsages};

use super::device::{Device, padded};
use super::facts::BINDING_ALIGNMENT;
use super::pipelines::{
    FIRST_PAGE_BINDING, PARAMETERS_BINDING, Pipelines, STATUS_BINDING, has_status,
};
use super::status;
use super::wgsl::View;
use crate::ir::{Origins, Sizes};
use crate::plan::BufferId;
use crate::target::StepTime;
use crate::target::kernels::{Field, Kernel};
use crate::{Error, Result};

/// What every adapter allows along one dimension of a grid.
const GRID_SIDE: u32 = 65_535;

/// A kernel with everything that one launch needs.
pub struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
    grid: [u32; 2],
}

/// What the kernels of one run have in common.
pub struct Binder<'a> {
    pub pipelines: &'a Pipelines,
    pub sizes: &'a Sizes,
    pub status: &'a Buffer,
    pub faults: &'a [Origins],
    /// Holds the kernels' parameters, and is replaced when it is full.
    parameters: Option<(Buffer, usize)>,
}

impl<'a> Binder<'a> {
    pub fn new(
        pipelines: &'a Pipelines,
        sizes: &'a Sizes,
        status: &'a Buffer,
        faults: &'a [Origins],
    ) -> Self {
        Self { pipelines, sizes, status, faults, parameters: None }
    }

    /// `locate` gives each of the solution's buffers, with the number of its bytes that are in use.
    pub fn bind<'b>(
        &mut self,
        kernel: &Kernel,
        locate: impl Fn(BufferId) -> (&'b Buffer, usize),
    ) -> Result<Dispatch> {
        let (device, parameters) = (self.pipelines.device, self.parameters(kernel)?);
        let mut entries = Vec::from_iter(
            parameters
                .iter()
                .map(|(buffer, range)| entry(PARAMETERS_BINDING, buffer, range.clone())),
        );
        entries.extend(has_status(kernel).then(|| entry(STATUS_BINDING, self.status, 0..4)));
        let (mut pages, mut bindings, page_bytes) =
            (Vec::new(), FIRST_PAGE_BINDING.., device.facts.page_bytes);
        for view in View::all(&kernel.fields, &kernel.writes) {
            let (buffer, bytes) = locate(view.buffer);
            pages.push(device.facts.pages(bytes));
            for (start, binding) in (0..padded(bytes)).step_by(page_bytes).zip(&mut bindings) {
                entries.push(entry(binding, buffer, start..padded(bytes).min(start + page_bytes)));
            }
        }
        let pipeline = self.pipelines.get(kernel, pages)?;
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
        let group = device.checked(|| device.inner.create_bind_group(&descriptor))?;
        let blocks = kernel.blocks(self.sizes)?[0];
        let rows = blocks.div_ceil(GRID_SIDE).max(1);
        Ok(Dispatch { pipeline: pipeline.inner, group, grid: [blocks.div_ceil(rows), rows] })
    }

    /// Puts a kernel's parameters on the device, if it has any.
    fn parameters(&mut self, kernel: &Kernel) -> Result<Option<(Buffer, std::ops::Range<usize>)>> {
        const CAPACITY: usize = 64 * BINDING_ALIGNMENT;
        let mut bytes = Vec::new();
        for field in &kernel.fields {
            match field {
                Field::I32(dim) => bytes.extend((dim.evaluate(self.sizes)? as i32).to_le_bytes()),
                Field::I64(dim) => bytes.extend(dim.evaluate(self.sizes)?.to_le_bytes()),
                Field::Fault(origins) => {
                    bytes.extend(status::code(self.faults, origins).to_le_bytes())
                }
                _ => {}
            }
        }
        if bytes.is_empty() {
            return Ok(None);
        }
        let (device, length) = (self.pipelines.device, padded(bytes.len()));
        let (buffer, start) = match self.parameters.take() {
            Some((buffer, used)) if used + length <= CAPACITY => (buffer, used),
            _ => (
                device
                    .buffer(CAPACITY.max(length), BufferUsages::UNIFORM | BufferUsages::COPY_DST)?,
                0,
            ),
        };
        device.checked(|| device.queue.write_buffer(&buffer, start as u64, &bytes))?;
        self.parameters =
            Some((buffer.clone(), start + length.next_multiple_of(BINDING_ALIGNMENT)));
        Ok(Some((buffer, start..start + length)))
    }
}

fn entry(binding: u32, buffer: &Buffer, range: std::ops::Range<usize>) -> BindGroupEntry<'_> {
    let (offset, size) = (range.start as u64, wgpu::BufferSize::new(range.len() as u64));
    BindGroupEntry {
        binding,
        resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size }),
    }
}

fn record<'d>(
    encoder: &mut wgpu::CommandEncoder,
    timestamp_writes: Option<wgpu::ComputePassTimestampWrites>,
    dispatches: impl IntoIterator<Item = &'d Dispatch>,
) {
    let mut pass =
        encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
    for Dispatch { pipeline, group, grid: [columns, rows] } in dispatches {
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, group, &[]);
        pass.dispatch_workgroups(*columns, *rows, 1);
    }
}

impl Device {
    pub fn enqueue<'d>(&self, dispatches: impl IntoIterator<Item = &'d Dispatch>) -> Result<()> {
        self.submit(|encoder| record(encoder, None, dispatches))
    }

    pub fn has_timer(&self) -> bool {
        self.inner.features().contains(wgpu::Features::TIMESTAMP_QUERY)
    }

    /// Runs groups of kernels one after another, waits, and says when each ran.
    pub fn time(&self, groups: &[Vec<&Dispatch>]) -> Result<Vec<StepTime>> {
        if !self.has_timer() {
            return Err(Error::unsupported(format!(
                "{} has no timestamps to time kernels by",
                self.facts.name
            )));
        }
        let mut stamps = vec![[0_u64; 2]; groups.len()];
        let at_once = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
        for (groups, stamps) in groups.chunks(at_once).zip(stamps.chunks_mut(at_once)) {
            let count = 2 * groups.len() as u32;
            let descriptor =
                wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
            let query_set = &self.checked(|| self.inner.create_query_set(&descriptor))?;
            let resolved = self.buffer(
                size_of_val(stamps),
                BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC,
            )?;
            self.submit(|encoder| {
                for (group, first) in groups.iter().zip((0..).step_by(2)) {
                    let writes = wgpu::ComputePassTimestampWrites {
                        query_set,
                        beginning_of_pass_write_index: Some(first),
                        end_of_pass_write_index: Some(first + 1),
                    };
                    record(encoder, Some(writes), group.iter().copied());
                }
                encoder.resolve_query_set(query_set, 0..count, &resolved, 0);
            })?;
            self.read(&resolved, 0, bytemuck::cast_slice_mut(stamps))?;
        }
        let (origin, period) =
            (stamps.first().map_or(0, |[start, _]| *start), self.queue.get_timestamp_period());
        let between = |from: u64, to: u64| {
            Duration::from_nanos((to.saturating_sub(from) as f64 * f64::from(period)) as u64)
        };
        Ok(stamps
            .iter()
            .map(|&[start, end]| StepTime {
                start: between(origin, start),
                duration: between(start, end),
            })
            .collect())
    }
}
