//! The adapters of this machine.

use std::sync::{LazyLock, OnceLock};

use wgpu::{CooperativeScalarType, DeviceType, Features, Limits};

use super::device::Device;
use super::facts::{BINDING_ALIGNMENT, Facts, Matrices};
use super::trial;
use crate::{Error, ErrorKind, Result};

/// Set to 1, it keeps to WebGPU's least features and limits.
const BASELINE: &str = "HIPWRIGHT_WGPU_BASELINE";
const MOST_THREADS: usize = 256;

pub struct Adapter {
    inner: wgpu::Adapter,
    features: Features,
    limits: Limits,
    pub facts: Facts,
    device: OnceLock<Result<Device>>,
    trusted: OnceLock<Facts>,
}

/// Discrete GPUs come first, and software last.
static ADAPTERS: LazyLock<Vec<Adapter>> = LazyLock::new(|| {
    // A debug build of hipwright is no reason to load the driver's validation layers.
    let defaults = wgpu::InstanceDescriptor::new_without_display_handle();
    let descriptor =
        wgpu::InstanceDescriptor { flags: wgpu::InstanceFlags::empty(), ..defaults }.with_env();
    let backends = descriptor.backends;
    let mut all = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
    all.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::Cpu => 2,
        _ => 1,
    });
    all.into_iter().map(Adapter::new).collect()
});

/// A line for each adapter, in the order in which [`crate::target::CompileOptions::device`] counts.
pub fn describe_adapters() -> Result<Vec<String>> {
    Adapter::get(0)?;
    Ok(ADAPTERS.iter().map(|adapter| adapter.facts.describe()).collect())
}

impl Adapter {
    pub fn get(number: usize) -> Result<&'static Self> {
        ADAPTERS.get(number).ok_or_else(|| match ADAPTERS.len() {
            0 => Error::new(
                ErrorKind::Unavailable,
                "there is no Vulkan, Metal or DirectX 12 adapter",
            )
            .help("install the GPU's driver; on Linux, its Vulkan driver and libvulkan.so.1"),
            count => Error::new(
                ErrorKind::Unavailable,
                format!("there is no wgpu adapter {number}, of {count}"),
            )
            .help("`hipwright devices` lists them"),
        })
    }

    /// The one device that the process opens on this adapter.
    pub fn device(&'static self) -> Result<&'static Device> {
        let open = || Device::open(&self.inner, self.features, self.limits.clone(), &self.facts);
        self.device.get_or_init(open).as_ref().map_err(Error::clone)
    }

    /// The facts by which to choose kernels.
    pub fn trusted_facts(&'static self) -> Result<&'static Facts> {
        let device = self.device()?;
        Ok(self.trusted.get_or_init(|| trial::trusted_facts(device)))
    }

    fn new(inner: wgpu::Adapter) -> Self {
        let info = inner.get_info();
        let (mut wanted, mut limits) = (Features::TIMESTAMP_QUERY, inner.limits());
        if std::env::var_os(BASELINE).is_some_and(|value| value == "1") {
            limits = Limits::default().or_worse_values_from(&limits);
        } else {
            wanted |= F64_FEATURES | Features::SUBGROUP;
        }
        let has_subgroups = (inner.features() & wanted).contains(Features::SUBGROUP);
        let subgroup_sizes = has_subgroups
            .then(|| [info.subgroup_min_size, info.subgroup_max_size].map(|it| it as usize));
        let matrices = subgroup_sizes.and_then(|[_, threads]| matrices(&inner, threads));
        if matrices.is_some() {
            wanted |= MATRIX_FEATURES;
        }
        let features = inner.features() & wanted;
        let threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        let page_bytes = limits.max_storage_buffer_binding_size.min(i32::MAX as u64) as usize;
        let facts = Facts {
            api: info.backend,
            is_software: info.device_type == DeviceType::Cpu,
            multiprocessors: match info.device_type {
                DeviceType::DiscreteGpu => 128,
                DeviceType::Cpu => 2,
                _ => 16,
            },
            threads: MOST_THREADS.min(threads as usize),
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            bindings: limits.max_storage_buffers_per_shader_stage as usize,
            page_bytes: page_bytes / BINDING_ALIGNMENT * BINDING_ALIGNMENT,
            has_f64: features.contains(F64_FEATURES),
            subgroup_sizes,
            matrices,
            driver: format!("{} {}", info.driver, info.driver_info),
            cuts_long_loops: info.driver == "llvmpipe",
            name: info.name,
        };
        Self { inner, features, limits, facts, device: OnceLock::new(), trusted: OnceLock::new() }
    }
}

const F64_FEATURES: Features = Features::SHADER_F64.union(Features::SHADER_INT64);
const MATRIX_FEATURES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16);

/// The kernels load matrices from arrays of vectors, which only Vulkan allows.
fn matrices(adapter: &wgpu::Adapter, threads: usize) -> Option<Matrices> {
    if adapter.get_info().backend != wgpu::Backend::Vulkan
        || !adapter.features().contains(MATRIX_FEATURES)
    {
        return None;
    }
    let suitable = adapter.cooperative_matrix_properties().into_iter().filter(|it| {
        (it.ab_type, it.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            && [it.n_size, it.k_size] == [it.m_size; 2]
            && it.m_size as usize <= threads
    });
    suitable.map(|it| it.m_size as usize).max().map(|side| Matrices { side, threads })
}
