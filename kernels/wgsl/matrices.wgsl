// Cooperative matrices of SIDE by SIDE, with f16 operands and f32 sums. Workgroup memory holds
// them in quads of elements, in which pitches are counted too.

alias Halves = vec4<f16>;
alias LeftMatrix = coop_matSIDExSIDE<f16, A>;
alias RightMatrix = coop_matSIDExSIDE<f16, B>;
alias SumMatrix = coop_matSIDExSIDE<f32, C>;
const SIDE_QUADS = SIDE / 4;

// Eight f16 elements.
alias Pack = vec4<u32>;
const PACK = 8;

// Each of TEAMS subgroups has its own matrices. If the driver makes subgroups smaller than it may,
// the extra ones repeat the work of others.
fn team() -> i32 { return remainder(subgroup, TEAMS); }
