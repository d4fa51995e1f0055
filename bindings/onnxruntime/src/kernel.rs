//! One compiled part of a graph, which ONNX Runtime runs as a single node.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use hipwright::exec::ParameterMap;
use hipwright::onnx::ElementType;
use hipwright::session::{Model, Session, Settings, within};
use hipwright::target::Argument;
use hipwright::{DType, Error, Result, Tensor};
use ort_sys::{OrtKernelContext, OrtStatusPtr as Status};

use crate::abi::{self, Kernel, Object};
use crate::api::{get, guard};
use crate::graph::{Graph, Node, view_tensor};
use crate::translate::{Constants, excerpt};

pub struct Part {
    session: Arc<Session>,
    /// Each parameter, with its position among the fused node's inputs.
    inputs: Vec<(usize, String)>,
    timeout: Option<Duration>,
}

impl Part {
    pub fn compile(graph: Graph, fused: Node, settings: &Settings) -> Result<Self> {
        let nodes = graph.nodes()?;
        let proto = excerpt(&nodes, &fused.writes()?, Constants::All)?;
        let mut inputs = Vec::new();
        for (position, value) in fused.inputs()?.into_iter().enumerate() {
            let name = value.map(|value| value.name()).transpose()?;
            inputs.extend(
                name.filter(|name| proto.input.iter().any(|it| it.name == *name))
                    .map(|name| (position, name)),
            );
        }
        let shapes =
            proto.input.iter().filter_map(|it| it.r#type.tensor_type.as_ref()?.shape.as_ref());
        let dims: Vec<_> = shapes.flat_map(|shape| &shape.dim).collect();
        let mut import = settings.import.clone();
        import.dim_params.retain(|name, _| dims.iter().any(|dim| dim.dim_param == *name));

        let mut model = Model::from_bytes(proto.into_model(graph.opsets()?), None, import)?;
        model.options = settings.applied_to(model.options);
        let session = model.compile(settings.target)?;
        tracing::info!(
            "{} nodes run on {}",
            nodes.len(),
            session.executable().backend().description()
        );
        // The inputs of a later part may have sizes or values that cannot be made up.
        if settings.warms_up
            && let Err(error) = session.warm_up(&[])
        {
            tracing::warn!("a part of the model could not be warmed up: {error}");
        }
        Ok(Self { session, inputs, timeout: settings.timeout })
    }

    pub fn hand_over(self) -> *mut Kernel {
        Object::hand_over(
            Kernel { version: abi::VERSION, create_state, compute, release_state },
            self,
        )
    }

    /// # Safety
    /// `context` is that of a call of this part's node.
    unsafe fn run(&self, context: *mut OrtKernelContext) -> Result<()> {
        let mut arguments = ParameterMap::with_capacity(self.inputs.len());
        for (position, name) in &self.inputs {
            // SAFETY: the node has this input, in host memory as we have no allocator.
            let (code, shape, bytes) = unsafe {
                let value = get!(KernelContext_GetInput(context, *position))?;
                if value.is_null() {
                    return Err(Error::invalid_input(format!("the input {name:?} is missing")));
                }
                view_tensor(value)?
            };
            let shape: Vec<_> = shape.into_iter().map(|length| length as usize).collect();
            let dtype = ElementType::from_code(code)?.storage();
            // SAFETY: an input stays as it is during the call, and the run keeps nothing of it.
            let tensor = unsafe { Tensor::viewing(dtype, &shape, bytes, Box::new(())) }?;
            arguments.insert(name.clone(), tensor.into());
        }
        // An application may bind one buffer to an input and to an output.
        let is_apart = |result: &Tensor| {
            let own = result.bytes().as_ptr_range();
            let inputs = arguments.values().flat_map(Argument::as_host);
            inputs
                .map(|it| it.bytes().as_ptr_range())
                .all(|it| it.end <= own.start || own.end <= it.start)
        };
        // SAFETY: the node has an output for each result, which nothing else uses during the call.
        let place = |position, dtype, shape: &[usize]| unsafe {
            let start = output(context, position, dtype, shape)?;
            Ok(Tensor::over(dtype, shape, start, Box::new(()))
                .filter(is_apart)
                .map(Tensor::in_huge_pages))
        };
        let results = within(self.timeout, || self.session.run_placing(&arguments, &place))?;
        let mut misplaced = Vec::new();
        for (position, result) in results.to_host()?.into_iter().enumerate() {
            // SAFETY: as above.
            let start = unsafe { output(context, position, result.dtype(), result.shape()) }?;
            if !result.is_empty() && start.cast_const() != result.bytes().as_ptr() {
                misplaced.push((start, result.into_owned()));
            }
        }
        for (start, result) in misplaced {
            // SAFETY: the output has the result's size.
            unsafe {
                start.copy_from_nonoverlapping(result.bytes().as_ptr(), result.bytes().len())
            };
        }
        Ok(())
    }
}

/// Where ONNX Runtime wants a result. Asking again for the same shape gives the same place.
///
/// # Safety
/// `context` is that of a call of a node that has this output.
unsafe fn output(
    context: *mut OrtKernelContext,
    position: usize,
    dtype: DType,
    shape: &[usize],
) -> Result<*mut u8> {
    let lengths: Vec<_> = shape.iter().map(|&length| length as i64).collect();
    // SAFETY: passed on to the caller.
    unsafe {
        let value =
            get!(KernelContext_GetOutput(context, position, lengths.as_ptr(), shape.len()))?;
        if Some(get!(GetTensorSizeInBytes(value))?) != dtype.bytes_for(shape) {
            return Err(Error::internal(format!(
                "output {position} has another type in ONNX Runtime"
            )));
        }
        Ok(get!(GetTensorMutableData(value))?.cast())
    }
}

/// The session keeps each caller's state itself.
unsafe extern "system" fn create_state(
    _: *mut Kernel,
    _: *mut c_void,
    state: *mut *mut c_void,
) -> Status {
    // SAFETY: it is the place for the result.
    unsafe { state.write(ptr::null_mut()) };
    Status::default()
}

extern "system" fn release_state(_: *mut Kernel, _: *mut c_void) {}

unsafe extern "system" fn compute(
    this: *mut Kernel,
    _: *mut c_void,
    context: *mut OrtKernelContext,
) -> Status {
    // SAFETY: `hand_over` made the kernel, and ONNX Runtime is calling its node.
    guard(|| unsafe { Object::<_, Part>::state(this).run(context) })
}
