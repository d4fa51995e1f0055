//! Holds a matrix kernel against a plain one before its first use on hardware that we have never run on.

use super::database::Database;
use super::field::Field;
use super::trials::agree;
use super::{Contest, Rig};
use crate::target::kernels::Machine;
use crate::target::tuning::{Chooser, uses_matrix_units};
use crate::{Error, ErrorKind, Result};

/// Replaces each winner whose results differ from a plain kernel's by that kernel, whatever chose it.
pub fn vet<'a, D: Machine>(
    fields: &[Field<'_, 'a, D>],
    contests: &mut [Contest<'a, D>],
    database: &Database,
    rig: &mut dyn Rig<D>,
) -> Result<()> {
    let mut pairs = Vec::new();
    for (field, contest) in fields.iter().zip(contests) {
        if uses_matrix_units(&contest.choices[0].name) {
            let at = field.plain()?;
            pairs.push((field, &mut contest.choices[0], at, field.choice(at, Chooser::CostModel)?));
        }
    }
    rig.compile(pairs.iter().flat_map(|(.., plain)| &plain.solution.kernels).collect())?;

    for (field, winner, at, plain) in pairs {
        // A saved program may meet its first such device where there is no compiler.
        rig.keep(&plain.solution.kernels)?;
        let key = format!("{} {:x}", field.key, rig.code_digest(&winner.solution.kernels)?);
        if !rig.can_run() || database.has_passed(&key) {
            continue;
        }
        let is_replaceable = !field.is_pinned() && at < field.legal().len();
        let found = rig.measure(&winner.solution, f64::INFINITY)?;
        let results = rig.measure(&plain.solution, f64::INFINITY)?.zip(found);
        let fault = format!("`{}` gives wrong results on this GPU", winner.name);
        match results.map(|((_, right), (_, found))| agree(field.work(), &right, &found)) {
            Some(true) => database.record_pass(&key),
            Some(false) if is_replaceable => {
                tracing::warn!("using a slower kernel for {}, since {fault}", field.step());
                *winner = plain;
            }
            Some(false) => {
                return Err(Error::new(ErrorKind::Device, fault).at(field.step()).help(
                    "drop the override or option that asks for it, and run `hipwright devices --check`",
                ));
            }
            // The sizes that stand in make no sense for this step, or do not fit the device.
            None if is_replaceable => *winner = plain,
            None => tracing::warn!("`{}` cannot be checked for {}", winner.name, field.step()),
        }
    }
    Ok(())
}
