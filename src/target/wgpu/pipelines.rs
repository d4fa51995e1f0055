//! Compiles kernels, each once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use wgpu::BufferBindingType;

use super::device::Device;
use super::wgsl::{self, View};
use crate::target::kernels::{Field, Kernel};
use crate::{Error, ErrorKind, Result};

pub const PARAMETERS_BINDING: u32 = 0;
pub const STATUS_BINDING: u32 = 1;
pub const FIRST_PAGE_BINDING: u32 = 2;

#[derive(Clone)]
pub struct Pipeline {
    pub inner: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// By source, and by the pages of each view.
type Compiled = FxHashMap<(Arc<str>, Vec<usize>), Pipeline>;

pub struct Pipelines {
    pub device: &'static Device,
    compiled: Mutex<Compiled>,
}

pub fn has_parameters(kernel: &Kernel) -> bool {
    kernel.fields.iter().any(|field| !matches!(field, Field::Words(..)))
}

pub fn has_status(kernel: &Kernel) -> bool {
    kernel.fields.iter().any(|field| matches!(field, Field::Fault(_)))
}

impl Pipelines {
    pub fn new(device: &'static Device) -> Self {
        Self { device, compiled: Mutex::default() }
    }

    /// A kernel whose views take these numbers of pages.
    pub fn get(&self, kernel: &Kernel, pages: Vec<usize>) -> Result<Pipeline> {
        let key = (kernel.source.clone(), pages);
        if let Some(pipeline) = self.compiled().get(&key) {
            return Ok(pipeline.clone());
        }
        let pipeline = self.compile(kernel, &key.1)?;
        self.compiled().insert(key, pipeline.clone());
        Ok(pipeline)
    }

    fn compile(&self, kernel: &Kernel, pages: &[usize]) -> Result<Pipeline> {
        let (device, facts) = (&self.device.inner, self.device.facts);
        let bindings = pages.iter().sum::<usize>() + usize::from(has_status(kernel));
        if bindings > facts.bindings {
            return Err(facts.too_many_bindings(bindings));
        }
        let source =
            wgpu::ShaderSource::Wgsl(wgsl::declare(kernel, pages, facts.page_bytes).into());
        let checks = wgpu::ShaderRuntimeChecks {
            // On Vulkan the hardware keeps accesses within their buffers.
            bounds_checks: facts.api != wgpu::Backend::Vulkan,
            force_loop_bounding: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        let (label, entries) = (Some(kernel.entry), layout(kernel, pages));
        let mut remarks = Vec::new();
        let compiled = self.device.checked(|| {
            let descriptor = wgpu::ShaderModuleDescriptor { label, source };
            // SAFETY: the kernels' loops end, and no index into their own arrays comes from data.
            let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
            remarks = pollster::block_on(module.get_compilation_info()).messages;
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label,
                entries: &entries,
            });
            let whole = wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            };
            let inner = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&device.create_pipeline_layout(&whole)),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            });
            Pipeline { inner, layout }
        });
        compiled.map_err(|error| match error.kind() {
            ErrorKind::Device => {
                let remarks: String = remarks.into_iter().map(|remark| remark.message).collect();
                Error::new(ErrorKind::Compile, format!("{}{remarks}", error.message()))
            }
            _ => error,
        })
    }

    fn compiled(&self) -> MutexGuard<'_, Compiled> {
        self.compiled.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn layout(kernel: &Kernel, pages: &[usize]) -> Vec<wgpu::BindGroupLayoutEntry> {
    let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let storage = |is_written: bool| BufferBindingType::Storage { read_only: !is_written };
    let mut all = Vec::from_iter(
        has_parameters(kernel).then(|| entry(PARAMETERS_BINDING, BufferBindingType::Uniform)),
    );
    all.extend(has_status(kernel).then(|| entry(STATUS_BINDING, storage(true))));
    let views = View::all(&kernel.fields, &kernel.writes).into_iter().zip(pages);
    let types =
        views.flat_map(|(view, &pages)| std::iter::repeat_n(storage(view.is_written), pages));
    all.extend((FIRST_PAGE_BINDING..).zip(types).map(|(binding, ty)| entry(binding, ty)));
    all
}
