//! A compiled module: the chosen kernels of each step, over buffers that all steps share.

use super::driver::{Device, DeviceBuffer, Function};
use super::opened::Gpu;
use super::{families, tuning, weights};
use crate::ir::{Module, Origins};
use crate::logging::timed;
use crate::plan::{self, Abilities, Caches};
use crate::target::StepInfo;
use crate::target::kernels::buckets;
use crate::target::kernels::linker::Linker;
use crate::target::kernels::posing::Posed;
use crate::target::kernels::steps::{Buffer, Place, Step, all_kernels, typical_steps};
use crate::{DType, Result};

pub struct Program {
    pub device: Option<Device>,
    pub plain_launches: bool,
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// See [`typical_steps`].
    pub typical_steps: Vec<usize>,
    pub caches: Vec<Caches>,
    /// The nodes of each lookup, by its code less one.
    pub faults: Vec<Origins>,
    /// Those of [`all_kernels`], or none without a device.
    pub functions: Vec<Function>,
    pub infos: Vec<StepInfo>,
    _weights: Option<DeviceBuffer>,
}

impl Program {
    pub fn compile(gpu: &Gpu, module: &Module) -> Result<Self> {
        let takes_transposed =
            &|dtype: DType| dtype.size() == 2 && families::is_hopper_type(&gpu.facts, dtype);
        let abilities = Abilities {
            takes_transposed,
            slides_over_planes: true,
            grows_caches: true,
            ..Abilities::NONE
        };
        let mut plan = plan::plan_with(module, abilities)?;
        let moments = super::moments::gather(&mut plan, &gpu.facts);
        if !plan.caches.is_empty() {
            super::together::join(&mut plan, &gpu.facts);
        }
        plan.steps.iter().for_each(|step| tracing::trace!("planned {step}"));
        let stand_ins = buckets::for_plan(module, &plan, &gpu.options.expected_sizes, &gpu.facts);
        let packings = super::packing::allot(&plan, &stand_ins, &gpu.facts);
        let posed = Posed::new(&plan, &stand_ins, &gpu.facts, |buffer, operand| {
            (operand.moment_parts, operand.packing) =
                (moments.get(&buffer).copied(), packings[buffer]);
        });
        let choices =
            timed("choosing kernels", || tuning::choose(gpu, &posed.distinct, &posed.runs))?;
        choices
            .iter()
            .flat_map(|choice| &choice.solution.kernels)
            .try_for_each(|kernel| gpu.code.keep(kernel))?;

        let mut linker = Linker::new(&plan);
        let (steps, infos) = posed.link(&choices, &mut linker);
        let Linker { mut buffers, preparations, faults, .. } = linker;
        let loaded = all_kernels(&steps).filter(|_| gpu.device.is_some());
        let functions = loaded.map(|kernel| gpu.code.function(kernel)).collect::<Result<_>>()?;
        let load = |device| weights::load(device, &gpu.code, &mut buffers, &steps, &preparations);
        let weights = timed("loading weights", || gpu.device.as_ref().map(load).transpose())?;
        buffers.iter_mut().for_each(|buffer| {
            if let Place::Pending(tensor) = &mut buffer.place {
                *tensor = None;
            }
        });
        let (device, plain_launches) = (gpu.device.clone(), gpu.options.plain_launches);
        Ok(Self {
            device,
            plain_launches,
            buffers,
            typical_steps: typical_steps(&steps),
            caches: plan.caches.clone(),
            steps,
            faults,
            functions,
            infos,
            _weights: weights,
        })
    }
}
