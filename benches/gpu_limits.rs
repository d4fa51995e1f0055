//! Measures what the GPU target promises besides speed, with outputs checked.
//!
//! `cargo bench --bench gpu_limits -- MODEL [BATCHxLENGTH...]`
//!
//! Sizes are for a model with symbols: those on an input's first axis take the batch, all others
//! the length.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use hipwright::exec::{Context, Executable, ParameterMap};
use hipwright::inputs::Generator;
use hipwright::ir::{Program, Sizes};
use hipwright::onnx::{self, Extent, ImportOptions};
use hipwright::plan::{self, Home};
use hipwright::target::gpu::compiler::serve_if_worker;
use hipwright::target::gpu::driver::Device;
use hipwright::target::{Argument, CompileOptions, Target};
use hipwright::{Tensor, passes};

const REPLAYS: usize = 1000;
const TIMED_RUNS: usize = 30;
const UNSEEN_SIZES: i64 = 16;
const MIB: f64 = (1 << 20) as f64;

fn main() -> Result<()> {
    serve_if_worker();
    let words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let (path, shapes) =
        words.split_first().context("usage: gpu_limits MODEL [BATCHxLENGTH...]")?;
    let (path, device) = (Path::new(path), Device::open(0)?);
    let program = onnx::load(path, &ImportOptions::default())?;
    let parse = |word: &String| {
        let (batch, length) = word.split_once('x').context("a size is written 8x128")?;
        Ok((batch.parse()?, length.parse()?))
    };
    let shapes: Vec<(i64, i64)> = shapes.iter().map(parse).collect::<Result<_>>()?;
    println!("{} on {device:?}", path.display());

    let (batch, length) = shapes.first().copied().unwrap_or((1, 1));
    let free = device.free_bytes()?;
    let mut model = Model::new(&program, false)?;
    let sizes = model.sizes(batch, length);
    let arguments = model.arguments(&sizes)?;
    model.latency(&arguments)?;
    memory(&model, &sizes, free.saturating_sub(device.free_bytes()?))?;
    replays(&mut model, &arguments)?;
    offload(&mut model, &sizes, &device)?;
    for &(batch, length) in &shapes {
        beside_static(&mut model, path, batch, length)?;
    }
    if !shapes.is_empty() {
        unseen(&mut model, batch, length)?;
    }
    Ok(())
}

struct Model<'a> {
    program: &'a Program,
    executable: Executable,
    context: Context,
}

impl<'a> Model<'a> {
    fn new(program: &'a Program, offload_copy: bool) -> Result<Self> {
        let options = CompileOptions { offload_copy, ..CompileOptions::default() };
        let executable = Executable::compile(program, Target::Gpu, &options)?;
        Ok(Self { program, context: executable.context()?, executable })
    }

    fn sizes(&self, batch: i64, length: i64) -> Sizes {
        let dims =
            self.executable.parameters().iter().flat_map(|(_, ty)| ty.shape.iter().enumerate());
        dims.filter_map(|(axis, dim)| {
            Some((dim.as_symbol()?.clone(), if axis == 0 { batch } else { length }))
        })
        .collect()
    }

    fn inputs(&self, sizes: &Sizes) -> Result<Vec<(String, Tensor)>> {
        let generate = |input: &Generator| Ok((input.name().to_owned(), input.generate(sizes)?));
        Generator::for_program(self.program).iter().map(generate).collect()
    }

    fn upload(&self, inputs: &[(String, Tensor)]) -> Result<ParameterMap> {
        let place = |tensor: &Tensor| match self.executable.is_offload_copy_set() {
            true => Ok(tensor.clone().into()),
            false => self.executable.backend().upload(tensor),
        };
        inputs.iter().map(|(name, tensor)| Ok((name.clone(), place(tensor)?))).collect()
    }

    fn arguments(&self, sizes: &Sizes) -> Result<ParameterMap> {
        self.upload(&self.inputs(sizes)?)
    }

    fn outputs(&mut self, arguments: &ParameterMap) -> Result<Vec<Tensor>> {
        Ok(self.context.run(arguments)?.iter().map(Argument::to_host).collect::<Result<_, _>>()?)
    }

    /// Of a run that is waited for.
    fn latency(&mut self, arguments: &ParameterMap) -> Result<Duration> {
        median(|| timed(|| Ok(self.context.run(arguments).map(drop)?)))
    }
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let clock = Instant::now();
    work().map(|()| clock.elapsed())
}

fn median(mut measure: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    let mut times: Vec<_> = (0..TIMED_RUNS).map(|_| measure()).collect::<Result<_>>()?;
    times.sort_unstable();
    Ok(times[TIMED_RUNS / 2])
}

/// Beside the weights and the most activations that are ever alive, inputs and outputs included.
fn memory(model: &Model, sizes: &Sizes, used: usize) -> Result<()> {
    let plan = plan::plan(&passes::optimize(
        &model.program.main,
        model.executable.backend(),
        &mut |_, _| {},
    )?)?;
    let touched: Vec<_> =
        plan.steps.iter().map(|step| [step.reads(), step.writes()].concat()).collect();
    let (mut weights, mut alive) = (0.0, vec![0.0; touched.len()]);
    for (id, buffer) in plan.buffers.iter().enumerate() {
        let size = (buffer.elements.evaluate_extent(sizes)? * buffer.dtype.size()) as f64 / MIB;
        let touches = |step: &Vec<_>| step.contains(&id);
        match (
            &buffer.home,
            touched.iter().position(touches).zip(touched.iter().rposition(touches)),
        ) {
            (Home::Constant(_), _) => weights += size,
            (Home::Arena, Some((first, last))) => {
                alive[first..=last].iter_mut().for_each(|sum| *sum += size)
            }
            (Home::Arena, None) => {}
            _ => alive.iter_mut().for_each(|sum| *sum += size),
        }
    }
    let peak = alive.into_iter().fold(0.0, f64::max);
    let (used, limit) = (used as f64 / MIB, weights + 1.25 * peak + 64.0);
    println!(
        "memory: {used:.0} MiB; limit {limit:.0} (weights {weights:.0}, live activations {peak:.1})"
    );
    Ok(())
}

fn replays(model: &mut Model, arguments: &ParameterMap) -> Result<()> {
    let first = model.outputs(arguments)?;
    for replay in 1..REPLAYS {
        ensure!(model.outputs(arguments)? == first, "replay {replay} gave other bits");
    }
    println!("replays: {REPLAYS} gave the same bits");
    Ok(())
}

fn offload(model: &mut Model, sizes: &Sizes, device: &Device) -> Result<()> {
    let (inputs, mut copying) = (model.inputs(sizes)?, Model::new(model.program, true)?);
    let (arguments, resident) = (copying.upload(&inputs)?, model.upload(&inputs)?);
    let outputs = model.outputs(&resident)?;
    require_alike(&outputs, &copying.outputs(&arguments)?)?;
    // The two take turns, so that both meet the same clock.
    let added = median(|| {
        let without = timed(|| Ok(model.context.run(&resident).map(drop)?))?;
        Ok(timed(|| Ok(copying.context.run(&arguments).map(drop)?))?.saturating_sub(without))
    })?;

    let up: usize = inputs.iter().map(|(_, tensor)| tensor.bytes().len()).sum();
    let down: usize = outputs.iter().map(|tensor| tensor.bytes().len()).sum();
    let (stream, buffer) = (device.stream()?, device.allocate(up.max(down))?);
    let mut pinned = device.allocate_pinned(up.max(down))?;
    let bare = median(|| {
        timed(|| {
            stream.upload(buffer.address(), &pinned[..up])?;
            Ok(stream.download(&mut pinned[..down], buffer.address())?)
        })
    })?;
    let limit = bare.mul_f64(1.3) + Duration::from_micros(20);
    println!(
        "offload of {up} + {down} bytes: adds {added:.1?}; limit {limit:.1?} (bare copies {bare:.1?})"
    );
    Ok(())
}

fn beside_static(model: &mut Model, path: &Path, batch: i64, length: i64) -> Result<()> {
    let inputs = model.inputs(&model.sizes(batch, length))?;
    let fixed = |tensor: &Tensor| tensor.shape().iter().map(|&size| Extent::Fixed(size)).collect();
    let input_dims = inputs.iter().map(|(name, tensor)| (name.clone(), fixed(tensor))).collect();
    let program = onnx::load(path, &ImportOptions { input_dims, ..ImportOptions::default() })?;
    let mut fixed = Model::new(&program, false)?;
    let arguments = model.upload(&inputs)?;
    require_alike(&fixed.outputs(&arguments)?, &model.outputs(&arguments)?)?;
    let (symbolic, fixed) = (model.latency(&arguments)?, fixed.latency(&arguments)?);
    let ratio = symbolic.div_duration_f64(fixed);
    println!(
        "{batch}x{length}: symbolic {symbolic:.1?}, static {fixed:.1?}, ratio {ratio:.2}; limit 1.15"
    );
    Ok(())
}

/// What the first run at a length takes beyond a later one.
fn unseen(model: &mut Model, batch: i64, longest: i64) -> Result<()> {
    let mut costs = Vec::new();
    for length in (longest - UNSEEN_SIZES).max(1)..longest {
        let arguments = model.arguments(&model.sizes(batch, length))?;
        let first = timed(|| Ok(model.context.run(&arguments).map(drop)?))?;
        costs.push(first.saturating_sub(model.latency(&arguments)?));
    }
    costs.sort_unstable();
    let (middle, most) =
        costs.get(costs.len() / 2).zip(costs.last()).context("the first length must exceed 1")?;
    println!("an unseen size: adds {middle:.1?}, at most {most:.1?}; limit 2 ms");
    Ok(())
}

/// Builds may choose other kernels, which round otherwise.
fn require_alike(expected: &[Tensor], found: &[Tensor]) -> Result<()> {
    for (expected, found) in expected.iter().zip(found) {
        let pairs = expected.scalars().zip(found.scalars()).map(|(a, b)| (a.to_f64(), b.to_f64()));
        let (error, norm) = pairs
            .fold((0.0, 0.0), |(error, norm), (a, b)| (error + (a - b) * (a - b), norm + a * a));
        ensure!(expected.shape() == found.shape() && error <= 1e-4 * norm, "the outputs differ");
    }
    Ok(())
}
