//! Checks arguments against types, and reads the symbols' values from their shapes.

use std::collections::BTreeMap;

use super::ParameterMap;
use crate::ir::{Dim, SYMBOL_LIMIT, SizeRange, Sizes, Symbol, Type};
use crate::target::Argument;
use crate::{Error, ErrorKind, Result};

/// A run's arguments in the order of the parameters, each in the memory where it is due, if
/// it matters.
pub(super) fn arguments(
    parameters: &[(String, Type)],
    given: &ParameterMap,
    on_device: Option<bool>,
) -> Result<Vec<Argument>> {
    let is_parameter = |name: &&String| parameters.iter().any(|(known, _)| known == *name);
    let complete = parameters.iter().all(|(name, _)| given.contains_key(name));
    if given.len() > parameters.len() || !complete {
        let names: Vec<_> = parameters.iter().map(|(name, _)| format!("`{name}`")).collect();
        let message = match parameters.iter().find(|(name, _)| !given.contains_key(name)) {
            Some((name, ty)) => format!("{} is missing: expected {}", place(name), describe(ty)),
            None => {
                let stranger = given.keys().filter(|name| !is_parameter(name)).min();
                format!("there is no {}", place(stranger.map_or("", String::as_str)))
            }
        };
        let help = format!("the parameters are: {}", names.join(", ").escape_debug());
        return Err(Error::invalid_input(message).help(help));
    }
    let located = |(name, _): &(String, Type)| {
        let argument = &given[name];
        match on_device {
            None => Ok(()),
            Some(true) => argument.as_device().map(drop).map_err(|error| {
                error.at(place(name)).help("upload it first, or compile with offload copy")
            }),
            Some(false) => argument.as_host().map(drop).map_err(|error| {
                error
                    .at(place(name))
                    .help("download it first, or compile for the GPU without offload copy")
            }),
        }?;
        Ok(argument.clone())
    };
    parameters.iter().map(located).collect()
}

/// Refuses an argument with a size outside the range that the user gave it.
pub(super) fn check_ranges(
    parameters: &[(String, Type)],
    ranges: &BTreeMap<Symbol, SizeRange>,
    given: &ParameterMap,
) -> Result<()> {
    for (name, ty) in parameters.iter().filter(|_| !ranges.is_empty()) {
        let shape = given.get(name).map(Argument::shape).filter(|shape| shape.len() == ty.rank());
        for (axis, (dim, size)) in ty.shape.iter().zip(shape.unwrap_or_default()).enumerate() {
            if let Some(SizeRange { min, max, .. }) = dim.as_symbol().and_then(|it| ranges.get(it))
                && !(min..=max).contains(&size)
            {
                let message = format!(
                    "axis {axis} (`{dim}`) has length {size}, outside its range of {min} to {max}"
                );
                return Err(Error::invalid_input(message)
                    .at(place(name))
                    .help("compile with a wider range, or with none to allow any size"));
            }
        }
    }
    Ok(())
}

pub(super) fn place(parameter: &str) -> String {
    format!("parameter `{}`", parameter.escape_debug())
}

fn describe(ty: &Type) -> String {
    format!("{} {:?}", ty.dtype, ty.shape)
}

/// Gives each symbol that has no value the one that the first argument to use it shows, then checks
/// every argument. A failure comes with the argument's position.
pub(super) fn bind<'a>(
    types: impl Iterator<Item = &'a Type> + Clone,
    arguments: &[Argument],
    sizes: &mut Sizes,
) -> Result<(), (usize, Error)> {
    for (ty, argument) in types.clone().zip(arguments) {
        for (dim, &size) in ty.shape.iter().zip(argument.shape()) {
            if let Some(symbol) = dim.as_symbol()
                && ty.rank() == argument.shape().len()
                && size <= SYMBOL_LIMIT as usize
                && !sizes.contains_key(symbol)
            {
                sizes.insert(symbol.clone(), size as i64);
            }
        }
    }
    let agrees = |(dim, &size): (&Dim, &usize)| {
        let value = match dim.as_symbol() {
            Some(symbol) => sizes.get(symbol).copied(),
            None => dim.evaluate(sizes).ok(),
        };
        value == Some(size as i64)
    };
    for (position, (ty, argument)) in types.zip(arguments).enumerate() {
        if (ty.dtype, ty.rank()) != (argument.dtype(), argument.shape().len())
            || !ty.shape.iter().zip(argument.shape()).all(agrees)
        {
            return Err((position, mismatch(ty, argument, sizes)));
        }
    }
    Ok(())
}

fn mismatch(ty: &Type, argument: &Argument, sizes: &Sizes) -> Error {
    let symbols = Dim::symbols(&ty.shape);
    let value = |symbol| Some(format!(" with {symbol} = {}", sizes.get(symbol)?));
    let values: Vec<_> = symbols.iter().filter_map(value).collect();
    let (dtype, shape) = (argument.dtype(), argument.shape());
    // Models often give one name to sizes that need not be equal.
    let fits =
        |(dim, &size): (&Dim, &usize)| dim.constant().is_none_or(|fixed| fixed == size as i64);
    let only_symbols =
        (ty.dtype, ty.rank()) == (dtype, shape.len()) && ty.shape.iter().zip(shape).all(fits);
    let (expected, found) = (describe(ty), format!("found {dtype} {shape:?}"));
    if only_symbols {
        let message = format!("expected {expected}{}, {found}", values.join(" and"));
        return Error::new(ErrorKind::SizeMismatch, message);
    }
    let error = Error::invalid_input(format!("expected {expected}, {found}"));
    if ty.dtype != dtype {
        error.help("inputs are never converted: give it the model's type, as NumPy's `astype` does")
    } else if ty.rank() == shape.len() + 1 {
        error.help("one item needs its batch axis too, of length 1")
    } else {
        error
    }
}
