//! Measures the inputs of a model's layers, so that quantising them costs nothing in a run.

use super::{Executable, ParameterMap};
use crate::ir::Program;
use crate::target::{CompileOptions, Precision, Quantization, Ranges, Target};
use crate::{Error, Result, passes};

/// Runs a program on typical inputs in host memory, and gives [`Quantization::ranges`].
///
/// Layers inside branches and loops get no range, nor do those of a model whose structure depends on
/// its inputs.
///
/// ```
/// use hipwright::exec::{Executable, calibrate, create_param_map};
/// use hipwright::target::{CompileOptions, EightBit, Target};
///
/// let program = hipwright::onnx::load("models/example.onnx".as_ref(), &Default::default())?;
/// let mut options = CompileOptions::default();
/// # let batch = create_param_map(&Executable::compile(&program, Target::Cpu, &options)?)?;
/// options.quantization.layers = Some(EightBit::Int8);
/// options.quantization.ranges = calibrate(&program, Target::Cpu, &options, [Ok(batch)])?.into();
/// let quantized = Executable::compile(&program, Target::Cpu, &options)?;
/// # Ok::<(), hipwright::Error>(())
/// ```
pub fn calibrate(
    program: &Program,
    target: Target,
    options: &CompileOptions,
    batches: impl IntoIterator<Item = Result<ParameterMap>>,
) -> Result<Ranges> {
    let options = CompileOptions {
        precision: Precision::Original,
        quantization: Quantization::default(),
        offload_copy: true,
        device: options.device,
        threads: options.threads,
        expected_sizes: options.expected_sizes.clone(),
        progress: options.progress.clone(),
        ..CompileOptions::default()
    };
    let backend = target.open(&options)?;
    let (probe, layers) = passes::range_probe(&program.main, &*backend)?;
    let mut ranges = Ranges::new();
    if layers.is_empty() || program.pending.is_some() {
        tracing::warn!("calibration finds no layer to measure in this model");
        return Ok(ranges);
    }
    let mut context = Executable::compile_with(probe.into(), target, backend, true)?.context()?;
    for (number, batch) in batches.into_iter().enumerate() {
        let place = |error: Error| error.at(format!("calibration batch {number}"));
        for (layer, found) in layers.iter().zip(context.run(&batch?).map_err(place)?) {
            let found = found.to_host()?;
            let range = ranges.entry(layer.clone()).or_insert_with(|| vec![0.0; found.len()]);
            for (greatest, &magnitude) in range.iter_mut().zip(found.as_slice::<f32>()?) {
                // The maximum of an empty batch is negative infinity.
                if magnitude.is_nan() || magnitude == f32::INFINITY {
                    let message = format!("the input of layer {layer:?} is not finite");
                    return Err(place(Error::invalid_input(message)));
                }
                *greatest = greatest.max(magnitude);
            }
        }
    }
    match ranges.is_empty() {
        true => Err(Error::invalid_input("there is no calibration data")),
        false => Ok(ranges),
    }
}
