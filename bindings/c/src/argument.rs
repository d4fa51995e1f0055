//! Arguments: a shape and an address, on the host or on a GPU.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use hipwright::onnx::ElementType;
use hipwright::target::gpu::interop::Exchange;
use hipwright::target::{self, DeviceTensor};
use hipwright::tensor::{Narrow, msgpack};
use hipwright::{DType, Error, Result, Tensor, inputs};

use crate::call::{Out, Status, Text, answer, change, create, element, given, guard, handle, list};
use crate::shape::Shape;

/// Copies share the memory, which the last of them frees unless it is the caller's.
#[derive(Clone)]
pub struct Argument {
    shape: Shape,
    address: *mut u8,
    memory: Memory,
}

#[derive(Clone)]
enum Memory {
    /// Only the program that it is passed to tells whether it is the host's or a GPU's.
    Borrowed,
    Host {
        _owner: Arc<dyn Any + Send + Sync>,
    },
    Device(DeviceTensor),
}

pub type Arguments = Vec<Argument>;
pub type Parameters = BTreeMap<String, Argument>;

impl Argument {
    /// Takes over `tensor`'s bytes, which C may then write.
    fn owning(shape: Shape, mut tensor: Tensor) -> Self {
        let address = tensor.exclusive_address().unwrap_or_else(|| tensor.bytes_mut().as_mut_ptr());
        Self { shape, address, memory: Memory::Host { _owner: Arc::new(tensor) } }
    }

    pub fn from_result(result: target::Argument, narrow: Option<Narrow>) -> Self {
        let shape = Shape::dense(ElementType::new(result.dtype(), narrow), result.shape());
        match result {
            target::Argument::Host(tensor) => Self::owning(shape, tensor),
            target::Argument::Device(tensor) => {
                Self { shape, address: tensor.address() as *mut u8, memory: Memory::Device(tensor) }
            }
        }
    }

    pub fn to_host(&self) -> Result<Tensor> {
        if let Memory::Device(tensor) = &self.memory {
            return tensor.download();
        }
        let Shape { lengths, strides, .. } = &self.shape;
        Tensor::from_strided(self.shape.dtype(), lengths, strides, self.host_bytes()?)
    }

    /// As [`Self::to_host`], without a copy where it can.
    ///
    /// # Safety
    /// The tensor is only read, and has gone when the caller of the library is returned to.
    pub unsafe fn view(&self) -> Result<Tensor> {
        if matches!(self.memory, Memory::Device(_)) || !self.shape.is_standard() {
            return self.to_host();
        }
        let (dtype, bytes) = (self.shape.dtype(), self.host_bytes()?);
        // SAFETY: passed on to the caller.
        unsafe { Tensor::viewing(dtype, &self.shape.lengths, bytes, Box::new(())) }
    }

    /// The memory must not be a device's.
    fn host_bytes(&self) -> Result<&[u8]> {
        // SAFETY: whoever made the argument vouched for a buffer of its shape.
        unsafe { list(self.address, self.shape.bytes()?) }
    }

    pub fn to_device(&self, exchange: &Exchange) -> Result<DeviceTensor> {
        match &self.memory {
            Memory::Device(tensor) => Ok(tensor.clone()),
            Memory::Host { .. } => {
                Err(Error::invalid_input("expected a device buffer, found a host buffer")
                    .help("upload it first, or compile with offload copy"))
            }
            Memory::Borrowed if !self.shape.is_standard() => {
                Err(Error::invalid_input("a device buffer must be dense and row-major"))
            }
            // SAFETY: without offload copy, the header asks for memory that the GPU can reach.
            Memory::Borrowed => unsafe {
                exchange.borrow(
                    (self.shape.dtype(), &self.shape.lengths),
                    self.address as u64,
                    Box::new(()),
                )
            },
        }
    }
}

handle!(Argument, migraphx_argument_destroy, migraphx_argument_assign_to);
handle!(Arguments, migraphx_arguments_destroy, migraphx_arguments_assign_to);
handle!(Parameters, migraphx_program_parameters_destroy, migraphx_program_parameters_assign_to);

#[unsafe(no_mangle)]
unsafe extern "C" fn migraphx_argument_create(
    out: Out<Box<Argument>>,
    shape: Option<&Shape>,
    address: *mut u8,
) -> Status {
    create(out, || Ok(Argument { shape: given(shape)?.clone(), address, memory: Memory::Borrowed }))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_argument_create_empty(
    out: Out<Box<Argument>>,
    shape: Option<&Shape>,
) -> Status {
    create(out, || {
        let shape = given(shape)?;
        Ok(Argument::owning(shape.clone(), Tensor::zeros(DType::U8, &[shape.bytes()?])?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_argument_generate(
    out: Out<Box<Argument>>,
    shape: Option<&Shape>,
    seed: usize,
) -> Status {
    create(out, || {
        let shape = given(shape)?;
        let span = shape.bytes()? / shape.dtype().size();
        Ok(Argument::owning(shape.clone(), inputs::random(shape.dtype(), &[span], seed as u64)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_argument_shape<'a>(
    out: Out<&'a Shape>,
    argument: Option<&'a Argument>,
) -> Status {
    answer(out, || Ok(&given(argument)?.shape))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_argument_buffer(out: Out<*mut u8>, argument: Option<&Argument>) -> Status {
    answer(out, || Ok(given(argument)?.address))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_argument_equal(
    out: Out<bool>,
    a: Option<&Argument>,
    b: Option<&Argument>,
) -> Status {
    answer(out, || Ok(given(a)?.to_host()? == given(b)?.to_host()?))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_argument_save(argument: Option<&Argument>, path: Text) -> Status {
    guard(|| msgpack::write(&path.path()?, &given(argument)?.to_host()?))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_argument_load(out: Out<Box<Argument>>, path: Text) -> Status {
    create(out, || Ok(Argument::from_result(msgpack::read(&path.path()?)?.into(), None)))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_arguments_size(out: Out<usize>, arguments: Option<&Arguments>) -> Status {
    answer(out, || Ok(given(arguments)?.len()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_arguments_get<'a>(
    out: Out<&'a Argument>,
    arguments: Option<&'a Arguments>,
    position: usize,
) -> Status {
    answer(out, || element(given(arguments)?, position))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_parameters_create(out: Out<Box<Parameters>>) -> Status {
    create(out, || Ok(Parameters::new()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_parameters_add(
    parameters: Option<&mut Parameters>,
    name: Text,
    argument: Option<&Argument>,
) -> Status {
    change(parameters, |parameters| {
        parameters.insert(name.get()?.into(), given(argument)?.clone());
        Ok(())
    })
}
