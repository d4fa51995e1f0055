//! Finds short launches that can run side by side, as the branches of an Inception block can.

use std::ops::Range;

use crate::plan::BufferId;

pub const MOST_STREAMS: usize = 4;
const LONGEST_SECTION: usize = 24;
/// A longer launch fills the device by itself.
const LONGEST_MICROSECONDS: f64 = 12.0;
/// A fork and a join, at which launches cannot start early.
const FORK_MICROSECONDS: f64 = 3.0;
/// Branches compete for multiprocessors, so only this share of the overlap is gained.
const EFFICIENCY: f64 = 0.6;

/// What scheduling needs to know of a launch.
pub struct Job {
    pub step: usize,
    pub reads: Vec<BufferId>,
    pub writes: Vec<BufferId>,
    pub microseconds: f64,
}

impl Job {
    /// Steps that write one buffer write different parts of it, and no element is written twice, so
    /// only reading orders two steps.
    fn needs(&self, earlier: &Job) -> bool {
        self.step == earlier.step || earlier.writes.iter().any(|buffer| self.reads.contains(buffer))
    }
}

/// Consecutive launches that start after all earlier ones and end before all later ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    pub jobs: Range<usize>,
    /// One for each job. No job needs one of its section on another stream.
    pub streams: Vec<usize>,
}

/// Cuts the jobs into sections so as to save the most time. Outside branches, each is one job.
pub fn sections(jobs: &[Job]) -> Vec<Section> {
    // The greatest saving from each job on, and the section with which it starts.
    let mut best = vec![(0.0, Vec::new()); jobs.len() + 1];
    for start in (0..jobs.len()).rev() {
        best[start] = (best[start + 1].0, vec![0]);
        let short = jobs[start..]
            .iter()
            .take(LONGEST_SECTION)
            .take_while(|job| job.microseconds <= LONGEST_MICROSECONDS);
        let (mut streams, mut loads) = (Vec::new(), [0.0; MOST_STREAMS]);
        for job in short {
            let mut needed = streams
                .iter()
                .zip(&jobs[start..])
                .filter(|(_, earlier)| job.needs(earlier))
                .map(|(&stream, _)| stream);
            let idlest = || {
                (0..MOST_STREAMS).min_by(|&a, &b| f64::total_cmp(&loads[a], &loads[b])).unwrap_or(0)
            };
            let stream = needed.next().unwrap_or_else(idlest);
            if needed.any(|other| other != stream) {
                break;
            }
            streams.push(stream);
            loads[stream] += job.microseconds;
            let overlap = loads.iter().sum::<f64>() - loads.into_iter().fold(0.0, f64::max);
            let saving = EFFICIENCY * overlap - FORK_MICROSECONDS + best[start + streams.len()].0;
            if saving > best[start].0 {
                best[start] = (saving, streams.clone());
            }
        }
    }
    let (mut all, mut start) = (Vec::new(), 0);
    while start < jobs.len() {
        let streams = std::mem::take(&mut best[start].1);
        let end = start + streams.len();
        all.push(Section { jobs: start..end, streams });
        start = end;
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Job `i` writes buffer `i + 1`.
    fn jobs(reads: &[&[BufferId]], microseconds: f64) -> Vec<Job> {
        let job = |(step, reads): (usize, &&[_])| Job {
            step,
            reads: reads.to_vec(),
            writes: vec![step + 1],
            microseconds,
        };
        reads.iter().enumerate().map(job).collect()
    }

    #[test]
    fn short_branches_fork_and_long_ones_do_not() {
        let block: &[&[_]] = &[&[0], &[1], &[1], &[3], &[1], &[5], &[2, 4, 6]];
        let found = sections(&jobs(block, 4.0));
        assert_eq!(found[1], Section { jobs: 1..6, streams: vec![0, 1, 1, 2, 2] });
        assert_eq!(found.len(), 3);
        assert_eq!(sections(&jobs(block, 40.0)).len(), block.len());
    }

    #[test]
    fn no_job_needs_one_on_another_stream() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let reads: Vec<Vec<_>> = (0..30)
                .map(|at| (0..rng.usize(1..3)).map(|_| rng.usize(0..=at)).collect())
                .collect();
            let jobs = jobs(&reads.iter().map(Vec::as_slice).collect::<Vec<_>>(), 5.0);
            let found = sections(&jobs);
            assert!(found.iter().flat_map(|section| section.jobs.clone()).eq(0..jobs.len()));
            for Section { jobs: range, streams } in found {
                for (a, b) in range.clone().flat_map(|b| (range.start..b).map(move |a| (a, b))) {
                    assert!(
                        !jobs[b].needs(&jobs[a])
                            || streams[a - range.start] == streams[b - range.start]
                    );
                }
            }
        }
    }
}
