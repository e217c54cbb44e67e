"""What each kind of finding and caveat says, where its numbers only fill blanks.

`{where}` is the finding's k, batch and context. The formats `ms`, `list`, `steps`, `cells` and
`differing` are those of `core.wording`.
"""

TEMPLATES = {
    # Findings
    "stalls": "{stalls:,} of {steps:,} decode steps are far slower than their like, at up to "
    "{longest_ms:ms} ms, and take {share:.0%} of the decode time. A cell's step time leaves them "
    "out.",
    "stalls_at_k": "Steps at {where} stall far more often than at another k, which adds "
    "{share:.0%} to their time. The advice counts that.",
    "thinned": "The recording is long, so the cells, their counts and the fits come from "
    "{share:.0%} of its steps, spread evenly over it.",
    "warm_up": "{steps:steps} came before their run had settled, and took {factor:.2f} times as "
    "long as later ones. They are left out of the step times.",
    "disturbed_run": "One run's steps at {where} take {step_ms:ms} ms, and another's "
    "{typical_ms:ms}. Such medians are left out as disturbed ({medians:,} in all).",
    "stray_request": "One row at {where} has an accept_len of {accept_len:.2f}, far from the "
    "others', as when a reply loops. Such rows are left out of accept_len ({rows:,} in all).",
    "adaptive_k": "k followed the acceptance while it ran, so large k ran on easy text and small k "
    "on hard text. These steps can't say which fixed k is best. To learn that, run each k as a "
    "fixed setting on the same prompts.",
    "expert_imbalance": "Uneven load on the experts of {ranks} ranks costs {imbalance_ms:ms} ms a "
    "{step} step, and {percent:.1f}% of {of}. `moeprof experts` says whether another placement "
    "would help.",
    # Setups
    "simulated": "The timings are simulated, not measured.",
    "setups_differ": "The runs differ in {differences:differing}, so each setup has cells and fits "
    "of its own. `moeprof compare` sets two side by side, and --pool treats them as one.",
    "pooled_unlike": "Runs are pooled although they differ in {differences:differing}.",
    "client_copies": "Where the client and the recorder measured the same k, the recorder's steps "
    "are used.",
    "sampled_times": "Step times in {slowed:,} of {cells:cells} come from sampled steps, for want "
    "of others. They include the cost of timing the phases.",
    "partly_measured": "`{phase}` is only partly measured: {found:,} of the {needed:,} {unit} that "
    "the model needs, in {short:,} of {samples:,} sampled {kinds:list} steps. The rest counts in "
    "the phase around it. `moeprof doctor PATH` shows which hooks fired.",
    # The line
    "noise": "Steps don't clearly lengthen with k, so no line is given for the whole step. Repeat "
    "the runs on a quiet machine, with the k in a new order each time, or add a larger k.",
    "misfit": "No line fits these steps: the best gives {line_ms:ms} ms at k = {k}, where they "
    "take {step_ms:ms}. Run k = {k} again, to see whether the curve bends there.",
    "base_extrapolated": "There is no k = 0, so the base is an extrapolation that includes the "
    "cost of turning speculation on.",
    "slope_holds_speculation": "With one k above 0, the cost per draft token includes that of "
    "turning speculation on. A second k would separate them.",
    "bend": "Speculation comes out negative, which means that the curve bends: the first draft "
    "tokens cost less than those from k = {first_k} to {last_k}.",
    "base_speculates": "The base has speculation on and nothing drafted. With it off it may be "
    "less.",
    "empty_draft": "The base has speculation off. With it on and nothing drafted, a step takes "
    "{step_ms:.2f} ms.",
    "no_interval": "The line has no point to spare, so no interval. Repeat a run or add a k.",
    "context_removed": "Context differs between the k, which moved their steps by up to "
    "{share:.1%}. Step times are adjusted to the same context.",
    "context_possible": "Context differs between the k, which may have moved their steps by up to "
    "{share:.1%}. The intervals allow for that. Give every k the same prompts to narrow them.",
    "drift_removed": "The machine's pace drifted by {share:.1%} from one k to another. Step times "
    "are adjusted to the middle of each run. Interleave the k to narrow the intervals.",
    "drift_possible": "The machine's pace may have drifted by {share:.1%} from one k to another. "
    "The intervals allow for that. Interleave the k to narrow them.",
    "rates_unfitted": "A rate without accept_len gives no step time at k = {ks:list}.",
    "thin_unfitted": "Too few timed steps at k = {ks:list} to enter the fit.",
    "thin_fitted": "The line rests on only {steps:steps} at k = {k}. Record more there.",
    "slope_unsplit": "Some k has no step split into every phase, so the slope isn't split either.",
    # Predictions
    "no_acceptance": "The input has no accept_len above k = 0, so tok/s is unknown there.",
    "adaptive_acceptance": "k followed the acceptance while it ran, so tok/s at a fixed k is "
    "unknown.",
    "short_drafts": "The drafter often offers fewer tokens than asked. These figures are for steps "
    "that verify k tokens, not for a server configured with that k.",
    "at_cliff": "{where} is far slower than its neighbours, so its measured time is shown.",
    "host_sets_pace": "The GPU waited for the host in short steps. A larger k fills that wait "
    "first, so there it adds less to a step than its work takes.",
    "one_batch": "Only one batch size was measured, so the interval at others allows for all that "
    "attention could cost. Measure a second size to narrow it.",
    "one_context": "Only a context of about {context:,} was measured, so the interval at others "
    "allows for all that attention could cost. Measure a second context to narrow it.",
    # Advice
    "best_at_reach": "k = {k} is the largest that this recording can speak for. Record at that k "
    "to learn whether a larger one gains more.",
    "ks_left_out": "There is no figure for a fixed k of {ks:list}. {why:refusal}",
    "offered_less": "The drafter offered {share:.0%} of the tokens that it was asked for. Steps "
    "are listed by the k that they verified, and the advice goes by the k that was configured.",
    "fastest_setup": "The runs differ in how they draft. This is for the fastest way: {label}.",
    "leaves_graphs": "With this setting, steps from batch {batch} up would have no CUDA graph. If "
    "you expect such batches, capture larger graphs.",
    "other_engine": "The figures are those of {ran:engine}. Steps in {engine:engine} cost "
    "something else, so its best k may differ.",
    # Comparisons
    "sides_differ": "A and B differ in {differences:differing}.",
    "little_overlap": "In one side's decode steps or in its prefill, only {percent:.0f}% of the "
    "work has its like on the other side. The rest is not compared. Record both under similar "
    "traffic.",
    "host_noise": "Prefill waits for the host, whose pace varies, so a noise of {percent:g}% "
    "between runs is assumed for it. Repeat the runs to measure it.",
    "stated_noise": "A side has one benchmark result, so a noise of {percent:g}% is assumed in "
    "the figures that the client states. Repeat the runs to measure it.",
    "unmatched": "Only {only} has {cells}.",
    "contexts_unlike": "At {where}, context averages {a:,.0f} in A but {b:,.0f} in B. The interval "
    "allows for its cost. Give both sides the same prompts to narrow it.",
    "split_unlike": "At {where}, A and B don't split the step into the same phases, so there is no "
    "difference for {phases:list}.",
    "noise_assumed": "In {unrepeated:,} of {cells:cells} a side ran once or in one process, so a "
    "noise of {percent:g}% between runs is assumed. Set it with --noise, or repeat the runs.",
}

WHY_NO_FIT = {
    "no_decode": "There is no decode step, so no fit. Record while the server is generating "
    "tokens.",
    "rates_only": "Rates without accept_len give no step times, so no fit. Add accept_len.",
    "no_averages": "No row gives a step time, so there is no fit. `moeprof run` times every step.",
    "no_times": "No decode step has a usable time, so there is no fit. Record a longer run.",
    "no_k": "The input doesn't say its k, so there is no fit. State it with --k.",
    "cliffs": "Cliffs leave fewer than two k at any one load, so there is no fit. Run smaller k.",
    "suspects": "Without the suspect cells no two k share a load, so there is no fit. Run them "
    "again.",
    "unlike_loads": "No two k share a setup, batch size and band of context, so there is no fit. "
    "Run them under the same load; --batch and --context state what a file doesn't.",
    "throttled": "Only k = {k} is timed, and the GPU was throttled too much to predict another k "
    "or to advise on one.",
    "few_samples": "Only k = {k} is timed, and too few steps have phases to predict another k. "
    "Report on a longer stretch of time.",
    "one_k": "Only k = {k} is timed, so there is no fit. Run k = {first} and k = {second} too, and "
    "report on all.",
}

_SWEEP = "Measure each k with `moeprof sweep`."
WHY_NO_ADVICE = {
    "one_k": "No two k have a rate at the same load, and only a recording can speak for a k that "
    "didn't run. Record the server with `moeprof run`, or measure each k with "
    "`moeprof sweep`.",
    "no_traffic": "Another load takes recorded traffic to replay. Record the server with "
    "`moeprof run`, or leave out --load.",
    "no_k": "No decode step says its k. Record while the server generates, or state it with --k.",
    "no_drafter": "Speculation was off, so what a drafter costs and gains is unknown. Record a "
    "minute with one at k = 3.",
    "adaptive": "k followed the acceptance while it ran. Record a minute at a fixed k.",
    "tree": f"The drafts form a tree, whose acceptance says nothing of another size. {_SWEEP}",
    "no_acceptance": "The steps don't say how many drafts were accepted. Record the rank that "
    "samples the tokens, or give each step its accepted count.",
    "no_model": "Too few decode steps were timed to predict another k. Record for longer.",
    "noisy": "The recorded steps are too few or too uneven to predict another k. Record for "
    "longer, or measure each k with `moeprof sweep`.",
    "unpredicted": "{why:refusal}",
    "misfit": "A replay of the requests misses their mean TPOT by {error_percent:+.0f}%, so it is "
    f"no model of this server. {_SWEEP}",
}

#: What a k that ran lacks, to be judged.
LACKS = {"thin": "too few steps", "no_rate": "no accept_len", "suspect": "steps that may be stalls"}

NEXT_RUN = {
    **{cause: f"it ran, but with {lack}" for cause, lack in LACKS.items()},
    "predicted": "the line and the acceptance model put it {gain_percent:.0f}% above the best",
    "edge": "the best k is the largest tried",
    "neighbour": "it lies beside the best k and has not been tried",
    "baseline": "it shows what speculation gains, and gives the break-even accept_len",
    "repeat": "it has been run once, and a repeat may settle the tie",
}

COST_MODEL_LACKS = {
    "cells": "timed cells: it takes four or more",
    "experts": "experts, since the model is dense",
    "shape": "counts of distinct experts, or the model's --num-experts and --top-k",
}
