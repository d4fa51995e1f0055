// Runs one matrix instruction on registers that the test laid out: 8 words each of A, B and D for
// each lane. The test defines CALL.

extern "C" __global__ void multiply(unsigned* words) {
  struct Operand { unsigned words[8]; };
  struct Registers { Operand a, b, d; };
  auto& [a, b, d] = reinterpret_cast<Registers*>(words)[threadIdx.x];
  d = CALL;
}
