//! Precompiled code objects through OpenCL, for devices that neither HIP nor CUDA drives.
//!
//! The system's OpenCL loader is found at run time. Models never run this way.

use std::path::Path;
use std::ptr;

use bytemuck::Pod;
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{self, CL_DEVICE_TYPE_ALL};
use opencl3::error_codes::{CL_DEVICE_NOT_FOUND, ClError};
use opencl3::memory::{self, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;
use opencl3::{kernel, platform};

use super::driver::{Architecture, DeviceProperties, image};
use crate::{Error, ErrorKind, Result, file};

/// Says what we were doing when a call failed.
fn failed(doing: &str) -> impl Fn(ClError) -> Error {
    move |status| {
        Error::new(
            ErrorKind::Device,
            format!("OpenCL failed while {doing}: {status} (error {})", status.0),
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Device(device::Device);

impl Device {
    /// The devices of all platforms. With none, the error says what to install.
    pub fn all() -> Result<Vec<Self>> {
        let mut all = Vec::new();
        let platforms = platform::get_platforms();
        for platform in platforms.iter().flatten() {
            match platform.get_devices(CL_DEVICE_TYPE_ALL) {
                Err(ClError(CL_DEVICE_NOT_FOUND)) => {}
                found => all.extend(found.map_err(failed("listing devices"))?),
            }
        }
        if all.is_empty() {
            let cause = platforms.err().map(|status| format!(" ({status})")).unwrap_or_default();
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("there is no OpenCL device{cause}"),
            )
            .help(
                "install a loader and a driver, such as ocl-icd-libopencl1 and pocl-opencl-icd",
            ));
        }
        Ok(all.into_iter().map(|id| Self(device::Device::new(id))).collect())
    }

    /// The device at `index` in [`Self::all`].
    pub fn open(index: usize) -> Result<Self> {
        let all = Self::all()?;
        all.get(index).copied().ok_or_else(|| {
            let message =
                format!("there is no OpenCL device {index}: this machine has {}", all.len());
            Error::new(ErrorKind::Unavailable, message).help("`hipwright devices` lists them")
        })
    }

    /// Its handle, for other users of OpenCL.
    pub fn id(self) -> opencl3::types::cl_device_id {
        self.0.id()
    }

    fn architecture(self) -> Option<Architecture> {
        let capability = self
            .0
            .compute_capability_major_nv()
            .and_then(|major| Ok(format!("sm_{major}{}", self.0.compute_capability_minor_nv()?)));
        let name = capability.or_else(|_| self.0.name()).ok()?;
        name.split([' ', ',', '(', ')']).find_map(|word| word.parse().ok())
    }

    /// Where the vendors' extensions are missing, a wave is 1 thread and the PCI position is 0.
    pub fn properties(self) -> Result<DeviceProperties> {
        let own = self.0;
        let read = || {
            let (shared_mem_per_block, limits) =
                (own.local_mem_size()? as usize, own.max_work_item_sizes()?);
            let amd = own.topology_amd().map(|it| [it.bus, it.device].map(u32::from));
            let nvidia = || Ok::<_, ClError>([own.pci_bus_id_nv()?, own.pci_slot_id_nv()? >> 3]);
            let [pci_bus_id, pci_device_id] =
                amd.or_else(|_| nvidia()).unwrap_or_default().map(|it| it as usize);
            let per_unit = own.local_mem_size_per_compute_unit_amd();
            Ok(DeviceProperties {
                name: own.board_name_amd().or_else(|_| own.name())?,
                total_global_mem: own.global_mem_size()? as usize,
                shared_mem_per_block,
                max_shared_memory_per_multi_processor: per_unit
                    .map_or(shared_mem_per_block, |it| it as usize),
                warp_size: own.wavefront_width_amd().or_else(|_| own.wrap_size_nv()).unwrap_or(1)
                    as usize,
                max_threads_per_block: own.max_work_group_size()?,
                max_threads_dim: std::array::from_fn(|axis| limits.get(axis).copied().unwrap_or(1)),
                max_grid_size: [i32::MAX as usize; 3],
                clock_rate: own.max_clock_frequency()? as usize * 1000,
                multi_processor_count: own.max_compute_units()? as usize,
                pci_bus_id,
                pci_device_id,
                ..DeviceProperties::of_architecture(self.architecture())
            })
        };
        read().map_err(failed("reading a device's properties"))
    }

    pub fn queue(self) -> Result<Queue> {
        let context = Context::from_device(&self.0).map_err(failed("creating a context"))?;
        #[allow(deprecated, reason = "its successor is missing from OpenCL 1.2")]
        let queue =
            CommandQueue::create_default(&context, 0).map_err(failed("creating a queue"))?;
        Ok(Queue { device: self, queue, context })
    }
}

/// A context on one device, whose work runs in order.
pub struct Queue {
    device: Device,
    queue: CommandQueue,
    context: Context,
}

/// A loaded code object.
pub struct Module(Program);

pub struct Kernel {
    kernel: kernel::Kernel,
    name: String,
}

/// Device memory, freed when dropped.
pub struct Buffer {
    memory: memory::Buffer<u8>,
    bytes: usize,
}

pub enum Argument<'a> {
    Buffer(&'a Buffer),
    /// The bytes of a number or a struct.
    Value(&'a [u8]),
    /// This many bytes of local memory.
    Local(usize),
}

impl Queue {
    /// Loads a binary that was compiled for the device. Source is not accepted.
    pub fn load_module(&self, binary: &[u8]) -> Result<Module> {
        let (name, devices) = (self.device.properties()?.name, [self.device.id()]);
        image::check(binary, self.device.architecture(), &name)?;
        // SAFETY: the device is the context's. With one device, the call's status is that device's.
        let program = unsafe { Program::create_from_binary(&self.context, &devices, &[binary]) };
        let mut program = program.map_err(failed(&format!("loading a code object on {name}")))?;
        program.build(&devices, "").map_err(|status| {
            let log = program.get_build_log(devices[0]).unwrap_or_default();
            failed(&format!("building a code object for {name}"))(status).help(log.trim())
        })?;
        Ok(Module(program))
    }

    pub fn load_module_file(&self, path: &Path) -> Result<Module> {
        self.load_module(&file::read(path)?).map_err(|error| error.at(path.display()))
    }

    /// A buffer with a copy of at least one element.
    pub fn upload<T: Pod>(&self, elements: &[T]) -> Result<Buffer> {
        let from: &[u8] = bytemuck::cast_slice(elements);
        // SAFETY: no host memory is lent to the buffer, and the write blocks.
        unsafe {
            let memory = memory::Buffer::create(
                &self.context,
                CL_MEM_READ_WRITE,
                from.len(),
                ptr::null_mut(),
            );
            let mut memory = memory.map_err(failed("allocating memory"))?;
            let written = self.queue.enqueue_write_buffer(&mut memory, CL_BLOCKING, 0, from, &[]);
            written.map_err(failed("copying to the device"))?;
            Ok(Buffer { memory, bytes: from.len() })
        }
    }

    /// A buffer's whole elements, after the queued work.
    pub fn download<T: Pod>(&self, buffer: &Buffer) -> Result<Vec<T>> {
        let mut elements = vec![T::zeroed(); buffer.bytes / size_of::<T>().max(1)];
        let to = bytemuck::cast_slice_mut(&mut elements);
        // SAFETY: the read blocks, and stays within both sides.
        let read =
            unsafe { self.queue.enqueue_read_buffer(&buffer.memory, CL_BLOCKING, 0, to, &[]) };
        read.map_err(failed("copying from the device")).map(|_| elements)
    }

    /// Runs `grid` workgroups of `block` threads, and waits for them.
    ///
    /// # Safety
    /// The arguments must be of the kinds that the kernel declares, and it must stay within its buffers.
    pub unsafe fn launch(
        &self,
        kernel: &mut Kernel,
        grid: [usize; 3],
        block: [usize; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        let Kernel { kernel, name } = kernel;
        let declared = kernel.num_args().map_err(failed("counting a kernel's arguments"))?;
        if declared as usize != arguments.len() {
            let given = arguments.len();
            return Err(Error::invalid_input(format!(
                "`{name}` takes {declared} arguments, not {given}"
            )));
        }
        for (position, argument) in (0..).zip(arguments) {
            // SAFETY: OpenCL copies the value at once, and checks its size.
            let set = unsafe {
                match argument {
                    Argument::Buffer(buffer) => kernel.set_arg(position, &buffer.memory.get()),
                    Argument::Local(bytes) => kernel.set_arg_local_buffer(position, *bytes),
                    Argument::Value(bytes) => kernel::set_kernel_arg(
                        kernel.get(),
                        position,
                        bytes.len(),
                        bytes.as_ptr().cast(),
                    )
                    .map_err(ClError),
                }
            };
            set.map_err(failed(&format!("setting argument {position} of `{name}`")))?;
        }
        let threads: [usize; 3] =
            std::array::from_fn(|axis| grid[axis].saturating_mul(block[axis]));
        // SAFETY: the sizes have three entries; the rest is passed on to the caller.
        let done = unsafe {
            self.queue.enqueue_nd_range_kernel(
                kernel.get(),
                3,
                ptr::null(),
                threads.as_ptr(),
                block.as_ptr(),
                &[],
            )
        };
        done.and_then(|done| done.wait())
            .map_err(failed(&format!("running `{name}` as {grid:?} of {block:?}")))
    }
}

impl Module {
    pub fn kernel_names(&self) -> Vec<&str> {
        self.0.kernel_names().split_terminator(';').collect()
    }

    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        if !self.kernel_names().contains(&name) {
            let message = format!("the code object has no kernel `{}`", name.escape_debug());
            return Err(Error::invalid_input(message)
                .help(format!("it has {}", self.kernel_names().join(", "))));
        }
        let kernel =
            kernel::Kernel::create(&self.0, name).map_err(failed("looking up a kernel"))?;
        Ok(Kernel { kernel, name: name.into() })
    }
}
