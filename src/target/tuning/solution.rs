//! What follows from a solution's name: its engine, its index, and the requirements that it meets.

use xxhash_rust::xxh3::xxh3_64;

use super::knobs::{KnobValue, knobs_of};
use crate::gemm::{ArithmeticUnit, KernelLanguage, Pin, Requirements};
use crate::{Error, Result};

/// AMD's indices all lie below this.
const FIRST_INDEX: i64 = 1 << 30;
/// This engine fits its knobs to each problem, so that its solutions cannot be listed. Their indices
/// are known by their top byte instead.
const FITTED_ENGINE: (&str, i64) = ("reduce", 0x5a);
const MATRIX_ENGINES: [&str; 6] = ["wgmma", "mma", "stream", "mfma", "wmma", "cooperative"];
/// NVIDIA's matrix instructions are reached through inline assembly, and AMD's through builtins.
const ASSEMBLY_ENGINES: [&str; 3] = ["wgmma", "mma", "stream"];
/// The knobs that count the blocks which share a sum.
const SPLITTING_KNOBS: [&str; 2] = ["split", "slices"];

pub fn engine_of(solution: &str) -> &str {
    solution.split(' ').next().unwrap_or_default()
}

/// A solution's number in override files, between 2^30 and 2^31. It depends only on the engine and
/// the knobs, and so holds in every release that has them.
pub fn solution_index(solution: &str) -> i64 {
    let hash = (xxh3_64(solution.as_bytes()) >> 1) as i64;
    match engine_of(solution) == FITTED_ENGINE.0 {
        true => (FITTED_ENGINE.1 << 24) | (hash % (1 << 24)),
        false => FIRST_INDEX + 1 + hash % (FIRST_INDEX - 1),
    }
}

/// A solution that hands its products to another engine has that one's name among its knobs.
fn involves(solution: &str, engines: &[&str]) -> bool {
    solution.split(' ').any(|word| engines.contains(&word))
}

pub fn uses_matrix_units(solution: &str) -> bool {
    involves(solution, &MATRIX_ENGINES)
}

pub fn uses_nvidia_matrix_units(solution: &str) -> bool {
    involves(solution, &ASSEMBLY_ENGINES)
}

/// The requirement that a solution fails, if any.
fn unmet(requirements: &Requirements, solution: &str) -> Option<&'static str> {
    let is_assembly = uses_nvidia_matrix_units(solution);
    let splits = || {
        knobs_of(solution).iter().any(|knob| {
            SPLITTING_KNOBS.contains(&knob.id) && matches!(knob.value, KnobValue::Int(2..))
        })
    };
    match (requirements.arithmetic_unit, requirements.kernel_language) {
        (ArithmeticUnit::Matrix, _) if !uses_matrix_units(solution) => {
            Some("the arithmetic unit is MFMA, and it does not use the matrix units")
        }
        (ArithmeticUnit::Vector, _) if uses_matrix_units(solution) => {
            Some("the arithmetic unit is VALU, and it uses the matrix units")
        }
        (_, KernelLanguage::Assembly) if !is_assembly => {
            Some("the kernel language is Assembly, and it has no inline assembly")
        }
        (_, KernelLanguage::Source) if is_assembly => {
            Some("the kernel language is Source, and it has inline assembly")
        }
        _ if requirements.deterministic && splits() => {
            Some("the mode is deterministic, and it splits a sum between blocks")
        }
        _ => None,
    }
}

/// The positions of the solutions that meet the requirements. With none, the error says what each
/// engine lacks.
pub fn admitted(requirements: &Requirements, solutions: &[&str]) -> Result<Vec<usize>> {
    let (mut positions, mut reasons) = (Vec::new(), Vec::new());
    for (at, solution) in solutions.iter().enumerate() {
        match unmet(requirements, solution) {
            None => positions.push(at),
            Some(reason) => reasons.push(format!("\n  {}: {reason}", engine_of(solution))),
        }
    }
    if positions.is_empty() {
        reasons.sort();
        reasons.dedup();
        let message = format!("no solution meets the request:{}", reasons.concat());
        return Err(Error::unsupported(message).help("relax that option, or choose other types"));
    }
    Ok(positions)
}

impl Pin {
    /// The position of its solution among a problem's legal ones. Nothing, with a notice, if this
    /// release no longer has it in its `catalogue`.
    pub(crate) fn position(
        &self,
        legal: &[&str],
        catalogue: fn() -> Vec<String>,
        problem: &str,
    ) -> Result<Option<usize>> {
        let Self { index, origin } = self;
        let is_meant = |name: &str| solution_index(name) == *index;
        if let Some(at) = legal.iter().position(|name| is_meant(name)) {
            return Ok(Some(at));
        }
        let cause = match catalogue().into_iter().find(|name| is_meant(name)) {
            Some(name) => format!("(`{name}`) cannot solve {problem} on this device"),
            None if index >> 24 == FITTED_ENGINE.1 => {
                format!(
                    "(of the engine `{}`) cannot solve {problem} on this device",
                    FITTED_ENGINE.0
                )
            }
            None if *index <= FIRST_INDEX => {
                format!("is one of AMD's, which mean nothing here, and cannot solve {problem}")
            }
            None => {
                tracing::warn!(
                    "{origin}: the solution {index} is retired or unknown, so {problem} is tuned afresh"
                );
                return Ok(None);
            }
        };
        Err(Error::invalid_input(format!("{origin}: the solution index {index} {cause}"))
            .help("`hipwright tune --from FILE -o NEW` tunes a file's problems for this device"))
    }
}
