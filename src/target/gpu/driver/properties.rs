//! A device's properties for people and scripts, under the names that HIP gives them.

use serde::Serialize;

use super::{Architecture, DeviceFacts};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceProperties {
    pub name: String,
    /// Such as `gfx942` or `sm_90a`, if it is a GPU that hipwright knows.
    pub architecture: Option<String>,
    /// AMD's processor number, such as 942, or 910 for gfx90a. It is 0 for other devices.
    pub gcn_arch: usize,
    pub total_global_mem: usize,
    pub shared_mem_per_block: usize,
    pub max_shared_memory_per_multi_processor: usize,
    pub warp_size: usize,
    pub max_threads_per_block: usize,
    pub max_threads_dim: [usize; 3],
    pub max_grid_size: [usize; 3],
    /// In kHz.
    pub clock_rate: usize,
    pub multi_processor_count: usize,
    #[serde(rename = "pciBusID")]
    pub pci_bus_id: usize,
    #[serde(rename = "pciDeviceID")]
    pub pci_device_id: usize,
}

impl DeviceProperties {
    pub(crate) fn of_architecture(architecture: Option<Architecture>) -> Self {
        let gcn_arch = match architecture {
            Some(Architecture::Gfx(id)) => {
                (id >> 12) * 1000 + (id >> 8 & 15) * 100 + (id >> 4 & 15) * 10 + (id & 15)
            }
            _ => 0,
        };
        Self {
            architecture: architecture.map(|it| it.to_string()),
            gcn_arch: gcn_arch.into(),
            ..Self::default()
        }
    }

    /// Those that choosing kernels needs too.
    pub(super) fn of_facts(facts: &DeviceFacts) -> Self {
        Self {
            name: facts.name.clone(),
            total_global_mem: facts.memory_bytes,
            shared_mem_per_block: facts.shared_bytes_per_block,
            max_shared_memory_per_multi_processor: facts.shared_bytes_per_multiprocessor,
            warp_size: facts.wave_size,
            multi_processor_count: facts.multiprocessors,
            ..Self::of_architecture(Some(facts.architecture))
        }
    }
}
