//! Times decoding token by token at batch 1, and checks every token's logits against PyTorch's.
//!
//! `cargo bench --bench decode -- FOLDER FORM [--profile]`, after `benches/decode/export.py FOLDER`
//!
//! A run's time is the host's, from making its inputs to having its logits in host memory. Picking is
//! the host's search of those for the likeliest token. The tokens fed are the seeded ones, so that
//! PyTorch's logits apply. Percentages are of the bandwidth, for the weights and caches read.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use hipwright::exec::{Executable, ParameterMap};
use hipwright::session::{RunOptions, Session};
use hipwright::target::gpu::compiler::serve_if_worker;
use hipwright::target::{Argument, CompileOptions, Target};
use hipwright::tensor::f16;
use hipwright::{Tensor, onnx};

/// The H100 SXM's, in bytes per second.
const BANDWIDTH: f64 = 3.35e12;
/// Of a token's logits, relative to their norm.
const MOST_ERROR: f64 = 1e-2;

fn main() -> Result<()> {
    serve_if_worker();
    let words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [folder, form, flags @ ..] = &words[..] else {
        anyhow::bail!("usage: decode FOLDER FORM [--profile]");
    };
    let (folder, clock) = (Path::new(folder), Instant::now());
    let program = onnx::load(&folder.join(form).join("model.onnx"), &Default::default())?;
    let options = CompileOptions { offload_copy: true, ..Default::default() };
    let session = Session::new(Executable::compile_owned(program, Target::Gpu, &options)?, 0);
    println!("{form}: loaded and compiled in {:.1} s", clock.elapsed().as_secs_f64());

    let facts: Facts = serde_json::from_slice(&std::fs::read(folder.join("facts.json"))?)?;
    for &prompt in &facts.prompts {
        let expected = std::fs::read(folder.join(format!("logits_{prompt}.f32")))?;
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&expected);
        let (start, rest) = facts.tokens[..prompt + facts.steps].split_at(prompt);
        let (mut checked, mut error) = (Vec::new(), 0.0_f64);
        let mut decoder = Decoder::new(&session, start)?;
        for (&token, expected) in rest.iter().zip(expected.chunks(expected.len() / facts.steps)) {
            let logits = decoder.feed(&[token])?.to_host()?;
            let own = relative_error(logits.as_slice()?, expected);
            ensure!(own <= MOST_ERROR, "after {} tokens the error is {own}", decoder.length);
            error = error.max(own);
            checked.push(likeliest(logits.as_slice()?));
        }

        let mut decoder = Decoder::new(&session, start)?;
        let [mut running, mut whole] = [Duration::ZERO; 2];
        for (&token, &checked) in rest.iter().zip(&checked) {
            let clock = Instant::now();
            let logits = decoder.feed(&[token])?.to_host()?;
            running += clock.elapsed();
            let picked = likeliest(logits.as_slice()?);
            whole += clock.elapsed();
            ensure!(picked == checked, "two runs picked different tokens");
        }
        let bytes = facts.weight_bytes + facts.bytes_per_position * (prompt + facts.steps / 2);
        let [run, whole] = [running, whole].map(|time| {
            let mean = time.as_secs_f64() / facts.steps as f64;
            format!("{:.0} us ({:.1}%)", mean * 1e6, 100.0 * bytes as f64 / mean / BANDWIDTH)
        });
        println!("after {prompt} tokens: {run} a run, {whole} with picking, error {error:.1e}");
        if flags == ["--profile"] {
            decoder.profile(rest[0])?;
        }
    }
    Ok(())
}

#[derive(serde::Deserialize)]
struct Facts {
    tokens: Vec<i64>,
    prompts: Vec<usize>,
    steps: usize,
    /// What one token has to read.
    weight_bytes: usize,
    bytes_per_position: usize,
}

struct Decoder<'a> {
    session: &'a Session,
    arguments: ParameterMap,
    length: usize,
}

impl<'a> Decoder<'a> {
    fn new(session: &'a Session, prompt: &[i64]) -> Result<Self> {
        let mut arguments = ParameterMap::new();
        for (name, ty) in session.executable().parameters() {
            // Caches start empty, and the other inputs are replaced.
            let mut shape: Vec<_> =
                ty.shape.iter().map(|it| it.constant().unwrap_or(0) as usize).collect();
            shape[0] = 1;
            arguments.insert(name.clone(), Tensor::zeros(ty.dtype, &shape)?.into());
        }
        let mut decoder = Self { session, arguments, length: 0 };
        decoder.feed(prompt)?;
        Ok(decoder)
    }

    fn set_tokens(&mut self, tokens: &[i64]) -> Result<()> {
        let (first, new) = (self.length, tokens.len());
        self.length += new;
        let inputs = [
            ("input_ids", Tensor::from_slice(&[1, new], tokens)?),
            ("attention_mask", Tensor::from_fn(&[1, self.length], |_| 1_i64)?),
            ("position_ids", Tensor::from_fn(&[1, new], |at| (first + at) as i64)?),
        ];
        for (name, tensor) in inputs {
            self.arguments.get_mut(name).into_iter().for_each(|it| *it = tensor.clone().into());
        }
        Ok(())
    }

    /// The logits. The caches are the model's last inputs, and all of its other outputs.
    fn feed(&mut self, tokens: &[i64]) -> Result<Argument> {
        self.set_tokens(tokens)?;
        let options = RunOptions {
            results_on_device: true,
            // Nobody reads the logits of a prompt.
            results_on_host: Vec::from_iter((tokens.len() == 1).then_some(0)),
            grows_caches: true,
            ..Default::default()
        };
        let mut results = self.session.run(&self.arguments, &options)?.values;
        let names = self.session.executable().parameters().iter().rev();
        for ((name, _), cache) in names.zip(results.drain(1..).rev()) {
            *self.arguments.get_mut(name).context("a cache has no argument")? = cache;
        }
        Ok(results.remove(0))
    }

    /// Prints the time of each kind of step in one more token.
    fn profile(&mut self, token: i64) -> Result<()> {
        self.set_tokens(&[token])?;
        let steps = self.session.executable().steps();
        let mut kinds = BTreeMap::<_, (usize, Duration, usize)>::new();
        for timed in self.session.profile(&self.arguments)? {
            let text = &steps[timed.step].text;
            let step = text.split('(').next().unwrap_or(text);
            let kernel = text.split(" [").nth(1).and_then(|it| it.split(':').next());
            let kind = kinds.entry((step, kernel.unwrap_or(""))).or_insert((
                timed.step,
                Duration::ZERO,
                0,
            ));
            (kind.1, kind.2) = (kind.1 + timed.duration, kind.2 + 1);
        }
        let mut kinds = Vec::from_iter(kinds);
        kinds.sort_by_key(|(_, (first, ..))| *first);
        for ((step, kernel), (_, time, count)) in kinds.iter().filter(|(_, it)| !it.1.is_zero()) {
            println!(
                "  {count:3} x {:6.1} us  {step} {kernel}",
                time.as_secs_f64() * 1e6 / *count as f64
            );
        }
        println!("  in all {:?}", kinds.iter().map(|(_, it)| it.1).sum::<Duration>());
        Ok(())
    }
}

fn likeliest(logits: &[f16]) -> usize {
    // As integers in this form, floats keep their order, and the compiler compares many at once.
    let key = |logit: &f16| {
        let bits = logit.to_bits() as i16;
        bits ^ ((bits >> 15) & i16::MAX)
    };
    let top = |part: &[f16]| part.iter().map(key).fold(i16::MIN, i16::max);
    let (number, part) =
        logits.chunks(1024).enumerate().max_by_key(|(_, part)| top(part)).unwrap_or_default();
    number * 1024 + (0..part.len()).max_by_key(|&at| key(&part[at])).unwrap_or(0)
}

fn relative_error(found: &[f16], expected: &[f32]) -> f64 {
    let squares = |(found, &expected): (&f16, &f32)| {
        [(found.to_f64() - f64::from(expected)).powi(2), f64::from(expected).powi(2)]
    };
    let [error, norm] =
        found.iter().zip(expected).map(squares).fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
    (error / norm).sqrt()
}
