//! `perf`: MIGraphX's report, with each step's arithmetic rate, memory rate and ONNX nodes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::figures::{Samples, milliseconds, significant};
use super::report::{self, Destination, Report, Roof};
use super::run::{RunFlags, warm_up};
use super::{render, timeline};
use crate::exec::{Executable, ParameterMap, StepProfile};
use crate::target::{Argument, StepInfo};

#[derive(clap::Args)]
pub struct Perf {
    /// How many runs to time, whole and then step by step
    #[arg(short = 'n', long, value_name = "N", default_value = "100")]
    iterations: NonZeroU32,
    /// In the summary, keep steps of different shapes apart
    #[arg(short, long)]
    detailed: bool,
    /// Write a typical run's timeline, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write the figures, a timeline and a roofline to a .json or a self-contained .html file
    #[arg(long, value_name = "FILE", value_parser = Destination::parse)]
    report: Option<Destination>,
    #[command(flatten)]
    flags: RunFlags,
}

/// What one step costs in a typical run, over all the times that it executes.
#[derive(Clone, Default)]
struct Cost {
    time: Duration,
    flops: u64,
    bytes: u64,
}

impl Perf {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let model = self.flags.model.load()?;
        let product_type = Roof::type_for(&model.program.main);
        let (executable, inputs, options) = self.flags.prepare_from(model)?;
        let mut context = executable.context()?;
        warm_up(&mut context, &inputs)?;
        let (mut totals, mut profiles) = (Vec::new(), Vec::new());
        for _ in 0..self.iterations.get() {
            let began = Instant::now();
            context.run(&inputs)?;
            totals.push(began.elapsed());
        }
        for _ in 0..self.iterations.get() {
            profiles.push(context.profile(&inputs)?);
        }

        let steps = context.executable().steps();
        let costs = typical_costs(steps.len(), &profiles);
        let in_steps = costs.iter().map(|cost| cost.time).sum();
        writeln!(
            out,
            "Target: {} ({})\n",
            executable.target(),
            executable.backend().description()
        )?;
        for (step, cost) in steps.iter().zip(&costs) {
            writeln!(out, "{}", step_line(step, cost, in_steps))?;
        }
        self.write_summary(out, &steps, &costs, in_steps)?;
        let between = Samples::new(profiles.iter().map(|run| time_between_steps(run)).collect());
        let totals = Samples::new(totals);
        let batch = self.flags.model.sizes.batch.unwrap_or_else(|| batch_of(&inputs));
        write_totals(out, &totals, batch, in_steps, between.typical())?;
        profiles.sort_by_key(|run| span(run));
        let median = &profiles[profiles.len() / 2];
        if let Some(path) = &self.trace {
            timeline::write(path, &steps, median)?;
        }
        if let Some(destination) = &self.report {
            let roof = Roof::measure(product_type, executable.target(), &options)?;
            destination.write(&self.report(
                &executable,
                (&totals, batch),
                (&steps, &costs),
                median,
                roof,
            ))?;
        }
        Ok(())
    }

    fn report<'a>(
        &self,
        executable: &Executable,
        (totals, batch): (&Samples, usize),
        (steps, costs): (&'a [StepInfo], &[Cost]),
        run: &[StepProfile],
        roof: Roof,
    ) -> Report<'a> {
        let ms = |time: Duration| time.as_secs_f64() * 1e3;
        let steps = steps.iter().zip(costs).map(|(step, &Cost { time, flops, bytes })| {
            let onnx_nodes = render::origins_json(&step.origins);
            report::Step {
                name: &step.name,
                text: &step.text,
                onnx_nodes,
                ms: ms(time),
                flops,
                bytes,
            }
        });
        let execution = |it: &StepProfile| report::Execution {
            step: it.step,
            start_ms: ms(it.start),
            ms: ms(it.duration),
        };
        Report {
            model: self.flags.model.name(),
            target: executable.target().to_string(),
            device: executable.backend().description(),
            iterations: self.iterations.get(),
            batch,
            total_ms: ms(totals.typical()),
            percentiles_ms: [0, 50, 90, 95, 99, 100]
                .map(|it| (it, ms(totals.percentile(it))))
                .into(),
            roof,
            steps: steps.collect(),
            timeline: run.iter().map(execution).collect(),
        }
    }

    fn write_summary(
        &self,
        out: &mut dyn Write,
        steps: &[StepInfo],
        costs: &[Cost],
        in_steps: Duration,
    ) -> Result<()> {
        let mut groups = BTreeMap::<String, (Duration, u32)>::new();
        for (step, cost) in steps.iter().zip(costs) {
            let name = match self.detailed {
                true => format!("{}<{}>", step.name, details(step)),
                false => step.name.clone(),
            };
            let (time, count) = groups.entry(name).or_default();
            *time += cost.time;
            *count += 1;
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, (time, _))| Reverse(*time));
        writeln!(out, "\nSummary:")?;
        for (name, (time, count)) in groups {
            let [total, each] = [time, time / count].map(milliseconds);
            writeln!(out, "{name}: {total} / {count} = {each}, {}%", share(time, in_steps).ceil())?;
        }
        Ok(())
    }
}

/// The first size of the inputs that have several axes, if they agree.
fn batch_of(inputs: &ParameterMap) -> usize {
    let shapes = inputs.values().map(Argument::shape).filter(|shape| shape.len() > 1);
    let sizes = BTreeSet::from_iter(shapes.map(|shape| shape[0]));
    sizes.first().copied().filter(|_| sizes.len() == 1).unwrap_or(1)
}

fn write_totals(
    out: &mut dyn Write,
    totals: &Samples,
    batch: usize,
    in_steps: Duration,
    between_steps: Duration,
) -> Result<()> {
    let total = totals.typical();
    let [min, median, p90, p95, p99, max] =
        [0, 50, 90, 95, 99, 100].map(|percent| milliseconds(totals.percentile(percent)));
    let [typical, mean] = [total, totals.mean()].map(milliseconds);
    writeln!(out, "\nBatch size: {batch}")?;
    writeln!(out, "Rate: {} inferences/sec", significant(batch as f64 / total.as_secs_f64()))?;
    writeln!(
        out,
        "Total time: {typical} (Min: {min}, Max: {max}, Mean: {mean}, Median: {median})"
    )?;
    writeln!(out, "Percentiles (90%, 95%, 99%): ({p90}, {p95}, {p99})")?;
    writeln!(out, "Total instructions time: {}", milliseconds(in_steps))?;
    let outside = significant((total.as_secs_f64() - in_steps.as_secs_f64()) * 1e3);
    writeln!(out, "Overhead time: {}, {outside}ms", milliseconds(between_steps))?;
    let [between, outside] =
        [share(between_steps, total), 100.0 - share(in_steps, total)].map(|it| it.round() as i64);
    Ok(writeln!(out, "Overhead: {between}%, {outside}%")?)
}

fn typical_costs(steps: usize, profiles: &[Vec<StepProfile>]) -> Vec<Cost> {
    let mut times = vec![vec![Duration::ZERO; profiles.len()]; steps];
    for (run, profile) in profiles.iter().enumerate() {
        profile.iter().for_each(|execution| times[execution.step][run] += execution.duration);
    }
    let typical = |times| Cost { time: Samples::new(times).typical(), ..Cost::default() };
    let mut costs: Vec<_> = times.into_iter().map(typical).collect();
    for execution in &profiles[0] {
        costs[execution.step].flops += execution.flops;
        costs[execution.step].bytes += execution.bytes;
    }
    costs
}

fn step_line(step: &StepInfo, cost: &Cost, in_steps: Duration) -> String {
    let (time, percent) = (milliseconds(cost.time), share(cost.time, in_steps).ceil());
    let mut line = format!("{}: {time}, {percent}%", step.text);
    for (amount, scale, unit) in [(cost.flops, 1e12, "TFLOP/s"), (cost.bytes, 1e9, "GB/s")] {
        if amount > 0 && !cost.time.is_zero() {
            let rate = amount as f64 / scale / cost.time.as_secs_f64();
            line += &format!(", {} {unit}", significant(rate));
        }
    }
    if !step.origins.is_empty() {
        line += &format!(" # {}", step.origins.join(", ").escape_debug());
    }
    line
}

/// What tells steps of one kind apart: the attributes, which give a kernel's sizes, or else the type.
fn details(step: &StepInfo) -> &str {
    let attributes = step.text.split_once('[').and_then(|(_, rest)| rest.rsplit_once("]("));
    let result = step.text.rsplit_once(" -> ").map_or("", |(_, result)| result);
    attributes.map_or(result, |(attributes, _)| attributes)
}

fn share(part: Duration, whole: Duration) -> f64 {
    if whole.is_zero() { 0.0 } else { 100.0 * part.div_duration_f64(whole) }
}

fn span(run: &[StepProfile]) -> Duration {
    run.iter().map(|execution| execution.start + execution.duration).max().unwrap_or_default()
}

fn time_between_steps(run: &[StepProfile]) -> Duration {
    span(run).saturating_sub(run.iter().map(|execution| execution.duration).sum())
}
