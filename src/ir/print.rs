//! Program text, in MIGraphX's form: `name = op[attributes](inputs) -> type, {lengths}, {strides}`.

use std::fmt::{self, Write};

use super::{Module, Op, Program, ScalarOp, Sliding, Submodule, Value};

/// Joins items with commas, inside braces.
fn list<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    format!("{{{}}}", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

fn sliding_attributes(sliding: &[Sliding]) -> String {
    let padding =
        sliding.iter().map(|axis| &axis.before).chain(sliding.iter().map(|axis| &axis.after));
    let (stride, dilation) =
        (sliding.iter().map(|axis| axis.stride), sliding.iter().map(|axis| axis.dilation));
    format!("padding={},stride={},dilation={}", list(padding), list(stride), list(dilation))
}

impl Op {
    pub fn name(&self) -> String {
        let name = match self {
            Self::Pointwise(op) => return op.name(),
            Self::Reduce { kind, .. } => return format!("reduce_{kind:?}").to_lowercase(),
            Self::Scan { kind, .. } => return format!("scan_{kind:?}").to_lowercase(),
            Self::Window { kind, .. } => return format!("window_{kind:?}").to_lowercase(),
            Self::Parameter { .. } => "@param",
            Self::Literal(_) => "@literal",
            Self::Size(_) => "size",
            Self::Iota(_) => "iota",
            Self::Reshape(_) => "reshape",
            Self::Permute(_) => "transpose",
            Self::Broadcast(_) => "broadcast",
            Self::Slice(_) => "slice",
            Self::Pad { .. } => "pad",
            Self::Concat { .. } => "concat",
            Self::Dot => "dot",
            Self::PackedDot => "packed_dot",
            Self::Convolution { .. } => "convolution",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::ScatterAlong { .. } => "scatter_along",
            Self::Sort { .. } => "sort",
            Self::Suppress { .. } => "suppress",
            Self::NonZero { .. } => "nonzero",
            Self::BindSizes(_) => "bind_sizes",
            Self::Attention { .. } => "attention",
            Self::If { .. } => "if",
            Self::Loop { .. } => "loop",
            Self::CopyToDevice => "hip::copy_to_gpu",
            Self::CopyToHost => "hip::copy_from_gpu",
        };
        name.into()
    }

    pub fn submodules(&self) -> Vec<&Submodule> {
        match self {
            Self::If { then, otherwise, .. } => vec![then, otherwise],
            Self::Loop { body, .. } => vec![body],
            _ => Vec::new(),
        }
    }

    /// What the result's type does not already say.
    fn attributes(&self) -> Option<String> {
        Some(match self {
            Self::Size(size) => format!("value={size}"),
            Self::Permute(axes) => format!("permutation={}", list(axes)),
            Self::Slice(ranges) => {
                let (starts, steps) = (
                    ranges.iter().map(|range| &range.start),
                    ranges.iter().map(|range| range.step),
                );
                format!("starts={},steps={}", list(starts), list(steps))
            }
            Self::Pad { amounts, fill } => {
                format!("before={},value={fill}", list(amounts.iter().map(|(before, _)| before)))
            }
            Self::Concat { axis } | Self::Gather { axis } | Self::Scan { axis, .. } => {
                format!("axis={axis}")
            }
            Self::Pointwise(ScalarOp::Cast(to) | ScalarOp::Bitcast(to)) => {
                format!("target_type={to}")
            }
            Self::Reduce { axes, .. } => format!("axes={}", list(axes)),
            Self::Window { window, sliding, .. } => {
                format!("lengths={},{}", list(window), sliding_attributes(sliding))
            }
            Self::Convolution { sliding, groups } => {
                format!("{},group={groups}", sliding_attributes(sliding))
            }
            Self::Scatter { axis, combine } => format!("axis={axis},combine={combine:?}"),
            Self::ScatterAlong { combine } => format!("combine={combine:?}"),
            Self::Sort { axis, descending, .. } => format!("axis={axis},descending={descending}"),
            Self::BindSizes(symbols) => format!("symbols={}", list(symbols)),
            Self::Attention { scale, zero_empty_rows } => {
                format!("scale={scale},zero_empty_rows={zero_empty_rows}")
            }
            Self::Loop { carried, .. } => format!("carried={carried}"),
            _ => return None,
        })
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Parameter { name, .. } => write!(f, "@param:{}", name.escape_debug()),
            Self::Literal(tensor) if tensor.len() <= 10 => {
                write!(f, "@literal{}", list(tensor.scalars()))
            }
            Self::Literal(_) => f.write_str("@literal{ ... }"),
            _ => write!(
                f,
                "{}{}",
                self.name(),
                self.attributes().map(|text| format!("[{text}]")).unwrap_or_default()
            ),
        }
    }
}

impl Module {
    /// What program text calls a value.
    pub fn value_name(&self, value: Value) -> String {
        match &self[value.node].op {
            Op::Parameter { name, .. } => name.escape_debug().to_string(),
            _ if value.result == 0 => format!("@{}", value.node.index()),
            _ => format!("@{}.{}", value.node.index(), value.result),
        }
    }

    fn value_list(&self, values: &[Value]) -> String {
        values.iter().map(|&value| self.value_name(value)).collect::<Vec<_>>().join(",")
    }

    /// One instruction's line of program text.
    pub fn line(&self, node: super::NodeId) -> String {
        let instruction = &self[node];
        let mut line = format!("{} = {}", self.value_name(node.into()), instruction.op);
        if !instruction.inputs.is_empty() {
            let _ = write!(line, "({})", self.value_list(&instruction.inputs));
        }
        let types: Vec<_> = instruction.types.iter().map(ToString::to_string).collect();
        line + " -> " + &types.join("; ")
    }
}

/// The alternate form, `{:#}`, adds each instruction's ONNX nodes.
impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (node, instruction) in self.instructions() {
            f.write_str(&self.line(node))?;
            if f.alternate() && !instruction.origins.is_empty() {
                write!(f, " # {}", instruction.origins.join(", ").escape_debug())?;
            }
            writeln!(f)?;
            for module in instruction.op.submodules() {
                let text =
                    if f.alternate() { format!("{:#}", **module) } else { module.to_string() };
                text.lines().try_for_each(|line| writeln!(f, "    {line}"))?;
            }
        }
        for assumption in self.assumptions() {
            writeln!(f, "@assume({} == {})", assumption.left, assumption.right)?;
        }
        writeln!(f, "@return({})", self.value_list(self.outputs()))
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "module: \"main\"")?;
        fmt::Display::fmt(&self.main, f)?;
        self.pending.map_or(Ok(()), |pending| writeln!(f, "{pending}"))
    }
}
