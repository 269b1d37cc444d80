// Reads a program and runs a grid of it. machine.py calls the functions at the end.
#include <memory>
#include <sstream>

#include "wave.h"

namespace {

constexpr u64 kMostStepsAWave = 1 << 30;

struct Program {
  std::vector<Instruction> instructions;
  std::vector<int> vector_registers;  // those that it names
};

struct Launch {
  const Region* regions;
  u64 region_count, image_base, arguments;
  u64* executions;  // counts for each instruction
  u32 entry, blocks[2], threads, lds_bytes;
  i32 arguments_register, block_registers[3];  // -1 for one that the kernel does not ask for
};

Opcodes opcodes(bool fnuz) {
  Opcodes table;
  add_scalar_opcodes(table);
  add_integer_opcodes(table);
  add_float_opcodes(table, fnuz);
  add_cross_lane_opcodes(table);
  add_memory_opcodes(table);
  return table;
}

#define MODIFIER(name) {#name, &Instruction::name}
const std::map<std::string, int Instruction::*> kModifiers = {
    MODIFIER(target),    MODIFIER(offset),       MODIFIER(offset0),  MODIFIER(offset1),
    MODIFIER(offen),     MODIFIER(lds),          MODIFIER(vmcnt),    MODIFIER(lgkmcnt),
    MODIFIER(op_sel),    MODIFIER(op_sel_hi),    MODIFIER(neg_lo),   MODIFIER(neg_hi),
    MODIFIER(clamp),     MODIFIER(bitop3),       MODIFIER(row_mask), MODIFIER(bank_mask),
    MODIFIER(dst_sel),   MODIFIER(dst_preserve), MODIFIER(src0_sel), MODIFIER(src1_sel),
    MODIFIER(bound_ctrl)};

// Reads what disassembly.py writes. Names that mean nothing here are added
// to `unknown`.
Instruction parse(const std::string& line, const Opcodes& table, std::string& unknown) {
  auto note = [&](const std::string& name) {
    if ((unknown + " ").find(" " + name + " ") == std::string::npos) unknown += " " + name;
  };
  std::istringstream words(line);
  Instruction op;
  std::string name;
  size_t operands;
  words >> op.address >> name >> operands;
  table.contains(name) ? void(op.opcode = table.at(name)) : note(name);
  op.operands.resize(operands);
  for (Operand& operand : op.operands) {
    words >> reinterpret_cast<char&>(operand.kind) >> operand.index >> operand.count >>
        operand.bits >> operand.negate >> operand.absolute >> operand.sign_extend;
  }
  for (int value; words >> name >> value;) {
    if (name == "dpp") {
      op.dpp_sources.assign(kLanes, value);
      for (int lane = 1; lane < kLanes; ++lane) words >> op.dpp_sources[lane];
    } else {
      kModifiers.contains(name) ? void(op.*kModifiers.at(name) = value) : note(name);
    }
  }
  return op;
}

void start(Wave& wave, const Program& program, const Launch& launch, std::array<u32, 3> block) {
  wave.image_base = launch.image_base, wave.next = launch.entry, wave.state = Wave::kRunning;
  wave.issued = wave.landed = {}, wave.loads = {};
  wave.sgpr.fill(kPoison);
  wave.set_pair(kExec, ~u64{0});
  for (int index : program.vector_registers) wave.vgpr[index].fill(kPoison);
  if (launch.arguments_register >= 0) wave.set_pair(launch.arguments_register, launch.arguments);
  for (int axis = 0; axis < 3; ++axis) {
    if (launch.block_registers[axis] >= 0) wave.sgpr[launch.block_registers[axis]] = block[axis];
  }
  for (int lane = 0; lane < kLanes; ++lane) wave.vgpr[0][lane] = wave.id * kLanes + lane;
}

void run_to_barrier(Wave& wave, const Program& program, u64* executions, u32& current) {
  wave.state = Wave::kRunning;
  for (u64 steps = 0; wave.state == Wave::kRunning; ++steps) {
    if (steps == kMostStepsAWave) throw Fault("the kernel does not end");
    if (wave.next >= program.instructions.size()) throw Fault("the kernel ran past its end");
    const Instruction& op = program.instructions[current = wave.next++];
    ++executions[current];
    wave.require_landed(op);
    op.opcode.run(wave, op);
  }
}

// The waves of a block take turns, each from one barrier to the next.
void run_grid(const Program& program, const Launch& launch, u32& current) {
  const u32 wave_count = launch.threads / kLanes;
  if (launch.threads % kLanes || wave_count > Lds::kMaxWaves) throw Fault("a bad block size");
  GlobalMemory global({launch.regions, launch.region_count});
  const auto storage = std::make_unique_for_overwrite<Wave[]>(wave_count);
  const std::span waves(storage.get(), wave_count);
  for (u32 block = 0; block < launch.blocks[0] * launch.blocks[1]; ++block) {
    Lds lds(launch.lds_bytes);
    for (Wave& wave : waves) {
      wave.id = &wave - waves.data(), wave.global = &global, wave.lds = &lds;
      start(wave, program, launch, {block % launch.blocks[0], block / launch.blocks[0], 0});
    }
    for (;; lds.pass_barrier()) {
      u32 ended = 0;
      for (Wave& wave : waves) {
        run_to_barrier(wave, program, launch.executions, current);
        ended += wave.state == Wave::kEnded;
      }
      if (ended == wave_count) break;
      if (ended) throw Fault("only some waves reach a barrier");
    }
  }
}

thread_local std::string message;

}  // namespace

extern "C" {

const char* last_message() { return message.c_str(); }

// Null if the text holds anything that is not emulated.
Program* load_program(const char* text, bool fnuz) {
  static const Opcodes tables[] = {opcodes(false), opcodes(true)};
  auto program = std::make_unique<Program>();
  std::array<bool, kVectorRegisters> named{};
  std::istringstream lines(text);
  message.clear();
  for (std::string line; std::getline(lines, line);) {
    program->instructions.push_back(parse(line, tables[fnuz], message));
    for (const Operand& operand : program->instructions.back().operands) {
      if (operand.kind == Operand::kVector) std::fill_n(&named[operand.index], operand.count, true);
    }
  }
  for (int index = 0; index < kVectorRegisters; ++index) {
    if (named[index]) program->vector_registers.push_back(index);
  }
  return message.empty() ? program.release() : nullptr;
}

void free_program(Program* program) { delete program; }

// The index of the instruction that faulted, or -1.
int run_program(const Program* program, const Launch* launch) {
  u32 current = 0;
  try {
    run_grid(*program, *launch, current);
    return -1;
  } catch (const std::exception& fault) {
    message = fault.what();
    return current;
  }
}
}
