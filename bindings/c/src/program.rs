//! Programs: read, quantised, compiled, run and saved.

use std::ffi::c_void;
use std::io::{self, Write};
use std::time::Duration;

use hipwright::exec::ParameterMap;
use hipwright::onnx::Bytes;
use hipwright::session::{Model, RunOptions, output_position, within};
use hipwright::target::{EightBit, NativeStream, Precision};
use hipwright::{Error, Result, Tensor};

use crate::argument::{Argument, Arguments, Parameters};
use crate::call::{Out, Status, Text, answer, c_text, change, create, given, guard, handle, list};
use crate::options::{Calibration, CompileOptions, FileOptions, OnnxOptions, Target};
use crate::shape::{NamedShapes, Shape, Shapes};

#[derive(Clone, Default)]
struct Program {
    /// Absent in a new program, which is only there to be assigned to.
    model: Option<Model>,
    timeout: Option<Duration>,
}

impl Program {
    fn new(model: Model) -> Self {
        Self { model: Some(model), timeout: None }
    }

    fn model(&self) -> Result<&Model> {
        self.model.as_ref().ok_or_else(empty)
    }

    fn model_mut(&mut self) -> Result<&mut Model> {
        self.model.as_mut().ok_or_else(empty)
    }

    fn run(&self, parameters: &Parameters, stream: Option<NativeStream>) -> Result<Arguments> {
        let (model, mut options) = (self.model()?, RunOptions::default());
        let session = model.session()?;
        options.stream = stream.filter(|_| session.device().is_some());
        let mut arguments = ParameterMap::new();
        if model.takes_device_buffers() {
            for (name, argument) in parameters {
                let buffer =
                    argument.to_device(session.exchange()?).map_err(|it| it.at(place(name)))?;
                match output_position(name) {
                    Some(position) => options.set_output(position, buffer),
                    None => _ = arguments.insert(name.clone(), buffer.into()),
                }
            }
        } else {
            // SAFETY: the run only reads its arguments, and keeps nothing of them.
            arguments = on_host(parameters, |argument| unsafe { argument.view() })?;
        }
        let results = within(self.timeout, || session.run(&arguments, &options))?;
        let ports = &results.executable.ports().outputs;
        let formats = ports.iter().flat_map(|port| vec![port.narrow; port.tensors]);
        Ok(results
            .values
            .into_iter()
            .zip(formats)
            .map(|(it, narrow)| Argument::from_result(it, narrow))
            .collect())
    }
}

fn empty() -> Error {
    Error::invalid_input("the program is empty").help("get one from parse_onnx or load")
}

fn place(parameter: &str) -> String {
    format!("parameter `{}`", parameter.escape_debug())
}

/// Arguments that lie on the host.
pub fn on_host(
    parameters: &Parameters,
    tensor: impl Fn(&Argument) -> Result<Tensor>,
) -> Result<ParameterMap> {
    let entry = |(name, argument): (&String, &Argument)| {
        Ok((name.clone(), tensor(argument).map_err(|error| error.at(place(name)))?.into()))
    };
    parameters.iter().map(entry).collect()
}

handle!(Program, migraphx_program_destroy, migraphx_program_assign_to);

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_create(out: Out<Box<Program>>) -> Status {
    create(out, || Ok(Program::default()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_parse_onnx(
    out: Out<Box<Program>>,
    path: Text,
    options: Option<&OnnxOptions>,
) -> Status {
    let OnnxOptions { import, data_folder } = options.cloned().unwrap_or_default();
    create(out, || {
        Model::open_with_data(&path.path()?, data_folder.as_deref(), import).map(Program::new)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn migraphx_parse_onnx_buffer(
    out: Out<Box<Program>>,
    data: *const u8,
    size: usize,
    options: Option<&OnnxOptions>,
) -> Status {
    let OnnxOptions { import, data_folder } = options.cloned().unwrap_or_default();
    create(out, || {
        // SAFETY: the header asks for `size` bytes.
        let bytes = Bytes::copy_from_slice(unsafe { list(data, size) }?);
        Model::from_bytes(bytes, data_folder.as_deref(), import).map(Program::new)
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_load(
    out: Out<Box<Program>>,
    path: Text,
    options: Option<&FileOptions>,
) -> Status {
    create(out, || {
        let mut model = Model::open(&path.path()?, Default::default())?;
        model.options.device = options.map_or(0, |options| options.device);
        model.restore()?;
        Ok(Program::new(model))
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_save(
    program: Option<&Program>,
    path: Text,
    _options: Option<&FileOptions>,
) -> Status {
    guard(|| given(program)?.model()?.to_saved().save(&path.path()?))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_compile(
    program: Option<&mut Program>,
    target: Option<&Target>,
    options: Option<&CompileOptions>,
) -> Status {
    let CompileOptions { offload_copy, exhaustive_tune, threads } =
        options.cloned().unwrap_or_default();
    change(program, |program| {
        let (model, &Target { kind, device }) = (program.model_mut()?, given(target)?);
        let base = model.options.clone();
        model.options = hipwright::target::CompileOptions {
            offload_copy,
            exhaustive_tune,
            threads,
            device,
            ..base
        };
        model.compile(kind).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_get_parameter_shapes(
    out: Out<Box<NamedShapes>>,
    program: Option<&Program>,
) -> Status {
    create(out, || {
        let model = given(program)?.model()?;
        let parameters = model.interface().parameters(model.takes_device_buffers()).into_iter();
        parameters
            .map(|(name, it)| Ok((c_text(&name), Shape::of(it, model.interface())?)))
            .collect()
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_get_output_shapes(
    out: Out<Box<Shapes>>,
    program: Option<&Program>,
) -> Status {
    create(out, || {
        let interface = given(program)?.model()?.interface();
        interface.outputs.iter().map(|output| Shape::of(output, interface)).collect()
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_print(program: Option<&Program>) -> Status {
    guard(|| {
        let text = given(program)?.model()?.to_string();
        io::stdout().write_all(text.as_bytes()).map_err(|cause| Error::io("stdout".as_ref(), cause))
    })
}

/// Instructions are always in an order in which they can run.
#[unsafe(no_mangle)]
extern "C" fn migraphx_program_sort(program: Option<&Program>) -> Status {
    guard(|| given(program).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_run(
    out: Out<Box<Arguments>>,
    program: Option<&Program>,
    parameters: Option<&Parameters>,
) -> Status {
    create(out, || given(program)?.run(given(parameters)?, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn migraphx_program_run_async(
    out: Out<Box<Arguments>>,
    program: Option<&Program>,
    parameters: Option<&Parameters>,
    stream: *mut c_void,
    _type_name: Text,
) -> Status {
    // SAFETY: the header asks for a stream of the program's GPU.
    let stream = unsafe { NativeStream::new(stream.expose_provenance()) };
    create(out, || given(program)?.run(given(parameters)?, Some(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn hipwright_program_set_timeout(
    program: Option<&mut Program>,
    milliseconds: u64,
) -> Status {
    let timeout = (milliseconds > 0).then(|| Duration::from_millis(milliseconds));
    guard(|| given(program).map(|program| program.timeout = timeout))
}

#[unsafe(no_mangle)]
extern "C" fn hipwright_program_warm_up(program: Option<&Program>) -> Status {
    guard(|| given(program)?.model()?.session()?.warm_up(&[]))
}

/// A context is the program under another name.
#[unsafe(no_mangle)]
extern "C" fn migraphx_program_experimental_get_context<'a>(
    out: Out<&'a Program>,
    program: Option<&'a Program>,
) -> Status {
    answer(out, || given(program))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_context_finish(context: Option<&Program>) -> Status {
    guard(|| given(context)?.model()?.session()?.wait())
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_context_get_queue(out: Out<usize>, context: Option<&Program>) -> Status {
    answer(out, || Ok(given(context)?.model()?.session()?.exchange()?.stream().handle()))
}

fn narrow(program: Option<&mut Program>, precision: Precision) -> Status {
    change(program, |it| {
        it.model_mut()?.options_before_compiling().map(|it| it.precision = precision)
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_quantize_fp16(program: Option<&mut Program>) -> Status {
    narrow(program, Precision::F16)
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_quantize_bf16(program: Option<&mut Program>) -> Status {
    narrow(program, Precision::BF16)
}

fn quantize(
    program: Option<&mut Program>,
    format: EightBit,
    target: Option<&Target>,
    batches: Option<&Calibration>,
) -> Status {
    change(program, |program| {
        let (model, target) = (program.model_mut()?, given(target)?);
        model.options_before_compiling()?.device = target.device;
        model.quantize(format, target.kind, batches.cloned().unwrap_or_default())
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_quantize_int8(
    program: Option<&mut Program>,
    target: Option<&Target>,
    batches: Option<&Calibration>,
) -> Status {
    quantize(program, EightBit::Int8, target, batches)
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_quantize_fp8(
    program: Option<&mut Program>,
    target: Option<&Target>,
    batches: Option<&Calibration>,
) -> Status {
    quantize(program, EightBit::Fp8, target, batches)
}
