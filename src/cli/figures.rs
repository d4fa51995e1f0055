//! Statistics of timings, and how they are printed.

use std::time::Duration;

/// Timings in ascending order. There is at least one.
pub struct Samples(Vec<Duration>);

impl Samples {
    pub fn new(mut timings: Vec<Duration>) -> Self {
        timings.sort();
        Self(timings)
    }

    pub fn percentile(&self, percent: usize) -> Duration {
        self.0[percent * (self.0.len() - 1) / 100]
    }

    pub fn mean(&self) -> Duration {
        mean(&self.0)
    }

    /// The mean without the lowest and the highest quarter.
    pub fn typical(&self) -> Duration {
        let quarter = self.0.len() / 4;
        mean(&self.0[quarter..self.0.len() - quarter])
    }
}

fn mean(timings: &[Duration]) -> Duration {
    timings.iter().sum::<Duration>() / timings.len() as u32
}

/// At least four significant digits, never with an exponent.
pub fn significant(value: f64) -> String {
    let decimals = if value.is_normal() { 3.0 - value.abs().log10().floor() } else { 0.0 };
    format!("{value:.*}", decimals.clamp(0.0, 12.0) as usize)
}

pub fn milliseconds(time: Duration) -> String {
    significant(time.as_secs_f64() * 1e3) + "ms"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statistics_follow_the_report_s_definitions() {
        let samples = Samples::new([100, 4, 3, 5, 0, 6, 1, 9].map(Duration::from_secs).into());
        assert_eq!((samples.typical().as_secs_f64(), samples.mean().as_secs()), (4.5, 16));
        assert_eq!([0, 50, 99, 100].map(|it| samples.percentile(it).as_secs()), [0, 4, 9, 100]);
    }

    #[test]
    fn numbers_keep_four_digits() {
        let printed = [0.0, 0.000123456, -1.23456, 123456.7].map(significant);
        assert_eq!(printed, ["0", "0.0001235", "-1.235", "123457"]);
    }
}
