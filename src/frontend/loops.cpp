// `for` and `while`. A run-time loop's body is compiled again until it is clear which variables it
// carries, since only running it shows which of its assignments are live.
#include <algorithm>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/containers.h"
#include "frontend/evaluator.h"
#include "frontend/lost_updates.h"

namespace deuteron::frontend {
namespace {

/// Python would run every loop, so short ones are unrolled where their variables may be needed as
/// constants afterwards. This many copies of a body compile about as fast as one.
constexpr int64_t kFewCopies = 64;

/// How far host code and called functions unroll a `while` in the hope that it ends.
constexpr int64_t kManyRounds = 1024;
constexpr int64_t kManySteps = 50'000;

std::optional<int64_t> constant_length(const Host& host, const Iteration& range) {
  std::vector<Expr> bounds;
  for (const Value& bound : {range.begins[0], range.ends[0], range.steps[0]}) {
    if (!bound.is<Expr>()) return std::nullopt;
    bounds.push_back(host.resolve(bound.get<Expr>()));
    if (!as_int(bounds.back())) return std::nullopt;
  }
  if (as_int(bounds[2]) == 0) return std::nullopt;
  return as_int(trip_count(bounds[0], bounds[1], bounds[2]));
}

/// Whether a variable has become unreadable because a loop could not carry it.
bool has_lost_any(const Variables& before, const Variables& after) {
  return std::any_of(after.begin(), after.end(), [&](const auto& entry) {
    const auto* unbound = entry.second.template as<Unbound>();
    const auto old = before.find(entry.first);
    return unbound != nullptr && unbound->code == Code::Type && old != before.end() &&
           !old->second.template is<Unbound>();
  });
}

Variables take_prefixed(Variables& variables, std::string_view prefix) {
  Variables taken;
  auto next = variables.lower_bound(std::string(prefix));
  while (next != variables.end() && next->first.starts_with(prefix)) {
    taken.insert(variables.extract(next++));
  }
  return taken;
}

}  // namespace

Evaluator::Checkpoint Evaluator::checkpoint() const {
  Checkpoint made{*frame_,     host_.loc,           host_.region,
                  host_.block, host_.block->size(), host_.plan.kernels.size()};
  if (const Device* device = context_.device) {
    made.ops = device->ops;
    made.op_count = device->ops->size();
    made.loops = device->loops;
    made.jagged = device->jagged;
  }
  return made;
}

void Evaluator::rewind(const Checkpoint& checkpoint) {
  *frame_ = checkpoint.frame;
  host_.loc = checkpoint.loc;
  host_.region = checkpoint.region;
  host_.block = checkpoint.block;
  host_.block->resize(checkpoint.statement_count);
  host_.plan.kernels.resize(checkpoint.kernel_count);
  if (Device* device = context_.device) {
    device->ops = checkpoint.ops;
    device->ops->resize(checkpoint.op_count);
    device->loops = checkpoint.loops;
    device->jagged = checkpoint.jagged;
  }
}

void Evaluator::within(const Node& node, int64_t index, const Action& action) {
  Path longer = path_;
  longer.emplace_back(&node, index);
  const Override path(path_, std::move(longer));
  budget_.spend(1);
  action();
}

void Evaluator::execute_loop(const Node& loop) {
  const Value iterable = loop.kind == Syntax::For ? evaluate(loop[1]) : Value{};
  Variables outer_flags;
  for (const char* flag : {kSkip, kBroken, kGoesOn}) {
    outer_flags.insert(frame_->variables.extract(flag));
  }
  outer_flags.merge(take_prefixed(frame_->variables, kLost));
  frame_->variables[kBroken] = boolean(false);
  ++frame_->loop_depth;
  loop.kind == Syntax::For ? execute_for(loop, iterable) : execute_while(loop);
  --frame_->loop_depth;

  Variables& variables = frame_->variables;
  const Value broken = variables.contains(kBroken) ? variables.at(kBroken) : boolean(false);
  for (const char* flag : {kSkip, kBroken, kGoesOn}) variables.erase(flag);
  variables.merge(outer_flags);
  // A return ends the loops round this one too.
  for (const char* flag : {kSkip, kBroken}) {
    if (variables.contains(kReturned) && variables.contains(flag)) {
      variables[flag] = variables.at(kReturned);
    }
  }
  const Node& otherwise = loop.children.back();
  if (otherwise.children.empty() || frame_->exited) return;
  branch(
      broken, [] {},
      [&] {
        mark_unskipped();
        execute_block(otherwise);
      });
}

void Evaluator::execute_for(const Node& loop, const Value& iterable) {
  const auto* iteration = iterable.as<Iteration>();
  if (iteration == nullptr) return unroll(loop, iterable);
  if (iteration->kind == Iteration::Kind::Range) return range_loop(loop, *iteration);
  unbind_targets(loop);
  if (context_.device == nullptr) return launch(loop, *iteration);
  nest(loop, *iteration, Values(iteration->ends.size()));
}

void Evaluator::unbind_targets(const Node& loop) {
  for_each_bound_name(loop[0], [&](const std::string& name) {
    frame_->host_names.erase(name);
    frame_->variables[name] =
        Unbound{"is the index of a loop that has ended", "read it inside the loop"};
  });
}

/// The paths that jumped join the others.
void Evaluator::end_body() {
  Variables& variables = frame_->variables;
  variables.erase(kSkip);
  for (const auto& [name, why] : take_prefixed(variables, kLost)) {
    variables[name.substr(kLost.size())] = why;
  }
}

void Evaluator::run_body(const Node& loop, const Value& index) {
  Variables& variables = frame_->variables;
  variables[kSkip] = variables.contains(kBroken) ? variables.at(kBroken) : boolean(false);
  assign(loop[0], index);
  for_each_bound_name(loop[0], [&](const std::string& name) {
    warn_of_lost_update(context_, loop[2], name, variables.at(name));
  });
  execute_block(loop[2]);
  end_body();
}

/// As in Python, the loop sees what its body does to a list, and shares an iterator with it.
void Evaluator::unroll(const Node& loop, const Value& iterable) {
  const auto* list = iterable.as<Sequence>();
  const std::shared_ptr<Values> items =
      list != nullptr && list->kind == Sequence::Kind::List
          ? list->items
          : std::make_shared<Values>(items_of(context_, iterable));
  const bool takes_items = is_iterator(iterable) && list->region == host_.region;
  if (!items->empty()) unbind_targets(loop);
  for (size_t i = 0; !frame_->exited && !flag_is(kBroken, true); ++i) {
    const size_t next = takes_items ? 0 : i;
    if (next >= items->size()) break;
    const Value item = (*items)[next];
    if (takes_items) items->erase(items->begin());
    within(loop, static_cast<int64_t>(i), [&] { run_body(loop, item); });
  }
  if (!flag_is(kBroken, false) && !flag_is(kBroken, true)) unbind_targets(loop);
}

/// In a kernel's own device code a `range` is a `dl.grid`. Elsewhere it is plain Python, whose body
/// may need the index as a constant, append to a list or change a shape.
void Evaluator::range_loop(const Node& loop, const Iteration& range) {
  const bool is_on_host = context_.device == nullptr;
  const auto at_run_time = [&] {
    unbind_targets(loop);
    is_on_host ? host_for(loop, range) : nest(loop, range, Values(1));
  };
  if (!is_on_host && frame_ == &frames_.front()) return at_run_time();
  const std::optional<int64_t> length = constant_length(host_, range);
  const bool is_short = length && *length <= kFewCopies / unrolled_copies_;
  const auto unrolled = [&] {
    const Values items = context_.items(range);
    const int64_t copies = unrolled_copies_ * std::max<int64_t>(std::ssize(items), 1);
    const Override count(unrolled_copies_, std::min(copies, kFewCopies + 1));
    unroll(loop, make_sequence(items));
  };
  // Each copy of a top-level loop would be a kernel to compile.
  if (is_short && !(is_on_host && has_syntax(loop[2], Syntax::For))) return unrolled();
  if (!length || *length > kMaxUnrolled) return at_run_time();
  const Checkpoint start = checkpoint();
  try {
    at_run_time();
    if (!is_short || !has_lost_any(start.frame.variables, frame_->variables)) return;
  } catch (const Error& error) {
    if (error.code() == Code::Limit) throw;
  }
  rewind(start);
  unrolled();
}

/// The condition is tested before the loop and again at the end of each round, so that it may have
/// effects, and the loop itself tests only a flag.
void Evaluator::execute_while(const Node& loop) {
  const Value holds = test(evaluate(loop[0]));
  frame_->variables[kGoesOn] = holds;
  if (unroll_while(loop)) return;
  context_.device == nullptr ? host_while(loop) : device_while(loop);
  const bool can_leave = has_syntax(loop[1], Syntax::Return) || has_syntax(loop[1], Syntax::Raise);
  if (flag_is(kGoesOn, true) && (context_.device != nullptr || !can_leave)) {
    throw context_.error(Code::Loop, "this loop never ends")
        .help("change what its condition tests, or leave it with break");
  }
}

void Evaluator::run_round(const Node& loop) {
  frame_->variables[kSkip] = boolean(false);
  mark_unskipped();
  execute_block(loop[1]);
  end_body();
  if (frame_->exited) return;
  const Value goes_on = choose(
      Value(frame_->variables.at(kBroken)), [] { return boolean(false); },
      [&] { return test(evaluate(loop[0])); });
  frame_->variables[kGoesOn] = goes_on;
}

/// Says whether constants alone brought the loop to its end. If not, it leaves no trace.
bool Evaluator::unroll_while(const Node& loop) {
  if (!flag_is(kGoesOn, true)) return flag_is(kGoesOn, false);
  Path place = path_;
  place.emplace_back(&loop, 0);
  if (run_time_loops_.contains(place)) return false;
  const Checkpoint start = checkpoint();
  Contents contents;
  for (const auto& entry : frame_->variables) contents.save(entry.second);
  const int64_t last_step = budget_.spent() + kManySteps;
  const bool is_python = context_.device == nullptr || frame_ != &frames_.front();
  const int64_t rounds = is_python ? kManyRounds : kFewCopies / unrolled_copies_;
  const Override count(unrolled_copies_, std::min(unrolled_copies_ * 8, kFewCopies + 1));
  const auto is_worth_it = [&] {
    return budget_.spent() < last_step &&
           host_.plan.kernels.size() <= start.kernel_count + kFewCopies;
  };
  for (int64_t i = 0; i < rounds && flag_is(kGoesOn, true) && is_worth_it(); ++i) {
    within(loop, i, [&] { run_round(loop); });
    if (frame_->exited || flag_is(kGoesOn, false)) return true;
  }
  run_time_loops_.insert(place);
  contents.restore();
  rewind(start);
  return false;
}

/// What one run-time loop carries. It starts from what the same loop was found to carry when the
/// loops round it were last compiled; otherwise each level of a nest would double the work.
class Evaluator::Carries {
 public:
  Carries(Evaluator& evaluator, const char* where, const ir::Axis* own_axis)
      : start(evaluator.checkpoint()),
        findings_(evaluator.findings_[evaluator.path_]),
        where_(where),
        own_axis_(own_axis) {
    restart();
  }

  const Checkpoint start;
  Variables before;
  Differences differences{{}, ""};

  /// Takes in the variables at the end of the body, and says whether all was foreseen.
  bool foresaw(const Variables& after) {
    if (after.contains(kResult) && !before.contains(kResult)) {
      findings_.result = placeholder(after.at(kResult));
      restart();
      return false;
    }
    if (differences.add(after)) return false;
    differences.record(findings_);
    return true;
  }

 private:
  void restart() {
    before = start.frame.variables;
    if (findings_.result) before.emplace(kResult, *findings_.result);
    differences = Differences(before, where_, own_axis_);
    differences.is_on_host = start.ops == nullptr;
    differences.may_wrap = true;
    differences.recall(findings_);
  }

  Findings& findings_;
  const char* where_;
  const ir::Axis* own_axis_;
};

void Evaluator::host_for(const Node& loop, const Iteration& range) {
  const Expr begin = context_.host_int(range.begins[0], "a loop's bound");
  const Expr end = context_.host_int(range.ends[0], "a loop's bound");
  const Expr step = context_.host_int(range.steps[0], "a loop's step");
  host_.check(negation(equal(step, integer(0))), Code::Loop, {{"a range's step cannot be 0"}},
              "use another step, or leave it out");
  const Expr index = host_.variable(begin, loop[0].kind == Syntax::Name ? loop[0].text : "i",
                                    std::min(host_.multiple_of(begin), host_.multiple_of(step)));
  plan::Block body = host_loop(loop, [&] { run_body(loop, index); });
  host_.emit(plan::For{index.slot, begin, end, step, std::move(body)});
}

void Evaluator::host_while(const Node& loop) {
  plan::Block body = host_loop(loop, [&] { run_round(loop); });
  host_.emit(plan::While{frame_->variables.at(kGoesOn).get<Expr>(), std::move(body)});
}

/// Gives the loop's body, and leaves the carried variables in slots that the body sets.
plan::Block Evaluator::host_loop(const Node& loop, const Action& body) {
  plan::Block block;
  within(loop, 0, [&] {
    Carries carries(*this, "round a host loop", nullptr);
    Differences& carried = carries.differences;
    for (;; rewind(carries.start)) {
      Values slots;
      const Variables entry = carried.map(
          carries.before, [&](const std::string& name, const Value& part, const Form& form) {
            return slots.emplace_back(host_variable(name, part, form));
          });
      block.clear();
      const Override inside(host_.block, &block);
      const Variables after = run_arm(entry, body);
      const bool exits = std::exchange(frame_->exited, false);
      if (!exits && !carries.foresaw(after)) continue;
      // The new values may depend on each other's old ones, so all are computed before any is set.
      Values nexts;
      carried.map(exits ? entry : after,
                  [&](const std::string& name, const Value& part, const Form& form) {
                    return nexts.emplace_back(host_variable(name, part, form));
                  });
      for (size_t i = 0; i < slots.size(); ++i) assign_slot(slots[i], nexts[i]);
      auto slot = slots.begin();
      frame_->variables = carried.map(
          carries.before, [&](const std::string&, const Value&, const Form&) { return *slot++; });
      return;
    }
  });
  return block;
}

void Evaluator::device_while(const Node& loop) {
  Device& device = *context_.device;
  device_loop(loop, nullptr, [&](const ir::Loop& made) {
    const Tensor goes_on = context_.tensor(frame_->variables.at(kGoesOn));
    device.builder().op(OpKind::Break, {device.emit(OpKind::Not, {goes_on.value})});
    // Random numbers depend on the position of each loop round them, so the rounds are counted.
    const size_t counter = ir::add_carry(device.kernel, made, device.kernel.index(0));
    ir::Range rounds = made.range();
    rounds.position = made.carried(counter);
    rounds.position->name = "round";
    rounds.stop = made.next(counter) =
        device.emit(OpKind::Add, {rounds.position, device.kernel.index(1)});
    device.loops.push_back(rounds);
    run_round(loop);
  });
}

/// Without a range the loop is endless. `body` adds the loop to those of the device.
void Evaluator::device_loop(const Node& loop, const ir::Range* range,
                            const std::function<void(const ir::Loop&)>& body) {
  Device& device = *context_.device;
  budget_.check_loop_depth(device.loops.size() + 1);
  within(loop, 0, [&] {
    Carries carries(*this, "round a loop", range != nullptr ? range->axis : nullptr);
    Differences& carried = carries.differences;
    for (;; rewind(carries.start)) {
      std::vector<ir::Value*> inits;
      carried.map(carries.before, [&](const std::string&, const Value& part, const Form& form) {
        inits.push_back(to_form(part, form));
        return part;
      });
      const ir::Loop made = range != nullptr ? device.builder().loop(*range, inits)
                                             : device.builder().endless_loop(inits);
      size_t next = 0;
      const Variables entry =
          carried.map(carries.before, [&](const std::string& name, const Value&, const Form& form) {
            made.carried(next)->name = made.op->results[next]->name = name;
            return form.wrap(made.carried(next++));
          });
      const Override inside(device.ops, &made.body().ops);
      const Variables after = run_arm(entry, [&] { body(made); });
      if (!carries.foresaw(after)) continue;
      next = 0;
      frame_->variables =
          carried.map(after, [&](const std::string&, const Value& part, const Form& form) {
            made.next(next) = to_form(part, form);
            return form.wrap(made.op->results[next++]);
          });
      device.loops = carries.start.loops;
      device.jagged = carries.start.jagged;
      return;
    }
  });
}

}  // namespace deuteron::frontend
