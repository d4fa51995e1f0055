//! Targets, and the options of parsing, compiling, files and quantising.

use std::path::PathBuf;

use hipwright::exec::ParameterMap;
use hipwright::ir::SizeRange;
use hipwright::onnx::{Extent, ImportOptions};
use hipwright::target::gpu::driver::Device;
use hipwright::{Error, Result};

use crate::argument::{Argument, Parameters};
use crate::call::{Out, Status, Text, answer, change, create, given, guard, handle, list};
use crate::program::on_host;
use crate::shape::Ranges;

#[derive(Clone)]
pub struct Target {
    pub kind: hipwright::target::Target,
    pub device: usize,
}

#[derive(Clone, Default)]
pub struct OnnxOptions {
    pub import: ImportOptions,
    pub data_folder: Option<PathBuf>,
}

#[derive(Clone, Default)]
pub struct CompileOptions {
    pub offload_copy: bool,
    pub exhaustive_tune: bool,
    pub threads: Option<usize>,
}

#[derive(Clone, Default)]
pub struct FileOptions {
    pub device: usize,
}

pub type Calibration = Vec<ParameterMap>;

handle!(Target, migraphx_target_destroy, migraphx_target_assign_to);
handle!(OnnxOptions, migraphx_onnx_options_destroy, migraphx_onnx_options_assign_to);
handle!(CompileOptions, migraphx_compile_options_destroy, migraphx_compile_options_assign_to);
handle!(FileOptions, migraphx_file_options_destroy, migraphx_file_options_assign_to);
handle!(
    Calibration,
    migraphx_quantize_int8_options_destroy,
    migraphx_quantize_int8_options_assign_to
);
handle!(
    Calibration,
    migraphx_quantize_fp8_options_destroy,
    migraphx_quantize_fp8_options_assign_to
);

/// A whole call that sets a field.
fn set<T>(options: Option<&mut T>, assign: impl FnOnce(&mut T)) -> Status {
    guard(|| given(options).map(assign))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_target_create(out: Out<Box<Target>>, name: Text) -> Status {
    let is_unknown =
        name.get().is_ok_and(|name| name.parse::<hipwright::target::Target>().is_err());
    let status = create(out, || Ok(Target { kind: name.get()?.parse()?, device: 0 }));
    if is_unknown { Status::UnknownTarget } else { status }
}

#[unsafe(no_mangle)]
extern "C" fn hipwright_device_count(out: Out<usize>) -> Status {
    answer(out, || Ok(Device::all().map_or(0, <[_]>::len)))
}

#[unsafe(no_mangle)]
extern "C" fn hipwright_device_limit_memory(device: usize, bytes: usize) -> Status {
    guard(|| Device::open(device).map(|device| device.limit_memory(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn hipwright_target_set_device(target: Option<&mut Target>, device: usize) -> Status {
    set(target, |target| target.device = device)
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_onnx_options_create(out: Out<Box<OnnxOptions>>) -> Status {
    create(out, || Ok(OnnxOptions::default()))
}

fn extent(range: &SizeRange) -> Result<Extent> {
    Extent::between(range.min, range.max, range.optimals.clone())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn migraphx_onnx_options_set_input_parameter_shape(
    options: Option<&mut OnnxOptions>,
    name: Text,
    lengths: *const usize,
    rank: usize,
) -> Status {
    change(options, |options| {
        // SAFETY: the header asks for `rank` lengths.
        let lengths = unsafe { list(lengths, rank) }?.iter().copied();
        options.import.input_dims.insert(name.get()?.into(), lengths.map(Extent::Fixed).collect());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_onnx_options_set_dyn_input_parameter_shape(
    options: Option<&mut OnnxOptions>,
    name: Text,
    ranges: Option<&Ranges>,
) -> Status {
    change(options, |options| {
        let extents = given(ranges)?.iter().map(extent).collect::<Result<_>>()?;
        options.import.input_dims.insert(name.get()?.into(), extents);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_onnx_options_set_default_dim_value(
    options: Option<&mut OnnxOptions>,
    size: usize,
) -> Status {
    set(options, |options| options.import.default_dim = (size > 0).then_some(Extent::Fixed(size)))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_onnx_options_set_default_dyn_dim_value(
    options: Option<&mut OnnxOptions>,
    range: Option<&SizeRange>,
) -> Status {
    change(options, |options| extent(given(range)?).map(|it| options.import.default_dim = Some(it)))
}

/// Loops run to their end, so neither of MIGraphX's limits is needed.
#[unsafe(no_mangle)]
extern "C" fn migraphx_onnx_options_set_default_loop_iterations(
    options: Option<&mut OnnxOptions>,
    _count: i64,
) -> Status {
    set(options, |_| {})
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_onnx_options_set_limit_loop_iterations(
    options: Option<&mut OnnxOptions>,
    _count: i64,
) -> Status {
    set(options, |_| {})
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_onnx_options_set_external_data_path(
    options: Option<&mut OnnxOptions>,
    folder: Text,
) -> Status {
    change(options, |options| folder.path().map(|folder| options.data_folder = Some(folder)))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_compile_options_create(out: Out<Box<CompileOptions>>) -> Status {
    create(out, || Ok(CompileOptions::default()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_compile_options_set_offload_copy(
    options: Option<&mut CompileOptions>,
    on: bool,
) -> Status {
    set(options, |options| options.offload_copy = on)
}

/// There is no fast math to turn off.
#[unsafe(no_mangle)]
extern "C" fn migraphx_compile_options_set_fast_math(
    options: Option<&mut CompileOptions>,
    _on: bool,
) -> Status {
    set(options, |_| {})
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_compile_options_set_exhaustive_tune_flag(
    options: Option<&mut CompileOptions>,
    on: bool,
) -> Status {
    set(options, |options| options.exhaustive_tune = on)
}

#[unsafe(no_mangle)]
extern "C" fn hipwright_compile_options_set_threads(
    options: Option<&mut CompileOptions>,
    threads: usize,
) -> Status {
    set(options, |options| options.threads = (threads > 0).then_some(threads))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_file_options_create(out: Out<Box<FileOptions>>) -> Status {
    create(out, || Ok(FileOptions::default()))
}

/// There is one format, which either of MIGraphX's names stands for.
#[unsafe(no_mangle)]
extern "C" fn migraphx_file_options_set_file_format(
    options: Option<&mut FileOptions>,
    format: Text,
) -> Status {
    change(options, |_| match format.get()? {
        "msgpack" | "json" => Ok(()),
        other => {
            Err(Error::invalid_input(format!("the format {other:?} is neither msgpack nor json")))
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipwright_file_options_set_device(
    options: Option<&mut FileOptions>,
    device: usize,
) -> Status {
    set(options, |options| options.device = device)
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_quantize_int8_options_create(out: Out<Box<Calibration>>) -> Status {
    create(out, || Ok(Calibration::new()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_quantize_fp8_options_create(out: Out<Box<Calibration>>) -> Status {
    migraphx_quantize_int8_options_create(out)
}

/// As in MIGraphX, the two kinds of product are always quantised together.
#[unsafe(no_mangle)]
extern "C" fn migraphx_quantize_int8_options_add_op_name(
    options: Option<&mut Calibration>,
    name: Text,
) -> Status {
    change(options, |_| match name.get()? {
        "dot" | "convolution" => Ok(()),
        other => Err(Error::invalid_input(format!(
            "only dot and convolution are quantised, not {other:?}"
        ))),
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_quantize_int8_options_add_calibration_data(
    options: Option<&mut Calibration>,
    batch: Option<&Parameters>,
) -> Status {
    change(options, |batches| {
        on_host(given(batch)?, Argument::to_host).map(|batch| batches.push(batch))
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_quantize_fp8_options_add_calibration_data(
    options: Option<&mut Calibration>,
    batch: Option<&Parameters>,
) -> Status {
    migraphx_quantize_int8_options_add_calibration_data(options, batch)
}
