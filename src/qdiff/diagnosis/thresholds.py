"""Every number that a verdict depends on, with the reason for its value.

Errors of logits are RMS. Figures are from SmolLM2-135M, whose logits have a spread of about 3.
"""

# Float32

# An error over the logits' own spread. Another order of summation gives about 2e-6, and the
# mildest rounding, an f16 cache, about 5e-4.
FLOAT32_NOISE = 3e-5
# A run's error over that of emulated float32. Orders of summation differ more than draws of one
# rounding do. Logits kept in 16 bits have an error of a known size, and so a closer limit.
FLOAT32_RATIO, STORED_RATIO = 8.0, 1.3
# A rounding comes into play in a run's calls if its error is this many times float32's.
IN_PLAY = 3.0

# Reading a run's rows

# A row of logits is a linear image of one hidden vector, so a sample tells as much as all of it.
SAMPLED_IDS = 1024
TOP_IDS = 64  # The most entries of a row that are used, where a run has only the best.
FORBIDDEN = -1e4  # Engines forbid a token with a logit at or below this, often minus infinity.
ABSURD = 1e18  # A logit whose square float32 cannot hold, as from unwritten memory.
# Servers give the logarithm of a float32 probability, which is coarse where that is subnormal.
LEAST_LOGPROB = -85.0
# Log-probabilities came from 16-bit logits if they have about as many ties as those would.
LEAST_TIES, TIE_RATIOS = 8, (0.6, 1.6)
# A logit is an outlier at this many times its row's median error. The largest of 10^7 normal
# errors is about 8 times.
OUTLIER = 15.0
# Outliers come from a repeat penalty if this share are tokens that came earlier. If more than the
# second share of all logits are outliers, they are no longer a few.
REPEATED_SHARE, FEW_OUTLIERS = 0.9, 0.01

# Whitening

RIDGE = 0.1  # Of the median variance: no direction is stretched much more than a typical one.
# The variances at which a direction of noise keeps half of its own: one that all rows share (a
# typical one has 1), one of a single row (a draw has 1 in all), and the row's own logits.
COMMON_VARIANCE, ROW_VARIANCE, LOGITS_VARIANCE = 2.0, 0.3, 0.1
LEAST_ROW_NOISE = 0.5  # Of the median row's. A few draws can make a row look quiet by luck.

# The fit of a rounding

# A run's error over that of the emulation of its rounding: in the median row, and in the worst.
RATIOS, ROW_RATIO = (1 / 3, 2.0), 8.0
RATIO_SLACK = 1.5  # Over the root of the rows: a few rows are a few draws, and so vary more.
# The ratio past which an error is more than a rounding's. A bug as large as the noise gives 1.4.
CLOSE_RATIO = 1.15
BROKEN_RATIO = 1.5  # The same for what is left of a large bug, beside the noise of a model with it.
# Real llama.cpp's error under 8 bits is within 4% of its emulation's, over 56 rows. So from the
# first ratio the search goes on, and from the second the run is not expected.
SURPLUS = 1.08, 1.2
SURPLUS_SLACK = 0.4  # Over the root of the rows.
LEAST_COARSE = 0.88  # The least such ratio under a coarse rounding. Real engines have 0.95 or more.
OUTSHONE = 0.05  # By so much, a better correlation shows that the engine has another rounding.
KIN_RATIO = 6.0  # Roundings with as many bits differ in size by less than this factor.
MIRROR_GAP = 0.15  # By how much a coarse rounding must correlate better than its mirror image.
MIX_GAIN = 0.03  # What a second rounding must add to the correlation.
# Correct engines correlate with their rounding at 0.2 to 0.6, or at 0.7 or more if it is steady.
# Bugs do at 0, give or take 0.09.
CORRELATED, CORRELATED_STEADY = 0.2, 0.4
# Among so many coarse roundings, one reaches 0.26 with a bug of its size. Under this correlation a
# cache, which has 0.55 or more, is not expected. FP8 activations have 0.2, so bugs are tried too.
FIRM = 0.35
HINT = 0.75  # The share of those correlations that leaves a doubt.
# Correlation times ratio: no more of an error can come from a rounding than that rounding gives.
MOST_SLOPE = 1.5
# A row was not rounded if its error is under this many times float32's, and this share of the
# rounding's. Many bugs spare position 0.
UNROUNDED = 4.0, 0.1
CHAOTIC = 0.02  # The error from which a rounding's has heavy tails.
# Under such a rounding one large activation can wipe out its block, and so spoil a row: one in a
# hundred, by up to three times `ROW_RATIO`. Position 0 can magnify noise five times more.
SPOILT_SHARE, SPOILT_RATIO, FIRST_ROW_RATIO = 0.01, 3.0, 5.0
# The rows from which a low correlation counts against a rounding, and from which it proves a bug.
ENOUGH_ROWS, AMPLE_ROWS = 16, 40
# Among roundings that fit, the correlation decides, less this much for a factor of e in size. A
# common one has a lead, over the root of the rows, which is about a correlation's own error.
SIZE_PENALTY, COMMON_LEAD = 0.3, 0.5

# Mixtures

FLIP_RATIO = 2.0  # By how much flipped routers raise a typical row's error, through the KV cache.
FLIP_SHARE = 0.5  # The most that a flip moves its own row, over the logits' spread.
ROUTER_PRECISION = 0.05  # The largest error of a router's logit under 8 bits, over their spread.

# The shape of an error

ONSET_RATIO = 2.0  # A row's error over the largest before it, from which it is a step.
STEP_RATIO = 1.2  # The same for the medians on each side of a call's edge, beyond chance.
GROWTH_RATIO = 1.6  # The last third's error over the first's, from which it grows.
QUIET_RATIO = 5.0  # The rows before a step of this size are searched by themselves too.

# The regression on a fault

SIGNIFICANT = 4.5  # Standard errors. Dozens of hypotheses are tried on each run.
SUSPECT = 3.5  # Standard errors: too few to name a bug, and too many to call the run expected.
LEAD = 2.5  # Standard errors from which a fault is worth fitting, or trying in fewer layers.
ALIGNED = 0.4  # Or this correlation, since the slopes of a chaotic model's rows scatter widely.
SLOPES = (0.55, 1.6)  # A variant that is nearly the engine's own bug gives a slope near 1.
# A fault is ruled out if its slope is this many standard errors from 1, and this far.
EXCLUDED = 3.0, 0.3
# Shares of the squared error that a fault explains: all but the last digit of a fitted amount;
# enough if the rest has 8-bit noise's size; enough if it has its pattern too; that of a near miss.
NEARLY_ALL, OVERWHELMING, SUBSTANTIAL, SUSPECT_SHARE = 0.999, 0.9, 0.5, 0.25
ROUGH_SHARE = 0.45  # A fault that rounds shares only the systematic part of its error.
# A bug can make a model magnify 8-bit noise until that is half of the error. With tiled heads, the
# right fault then explains 0.4, and the next one 0.01.
CHAOTIC_SHARE = 0.3
# With no scale on attention's scores, nearly all of it is noise. The run must then be this nearly
# as like that model as its own two emulations are, and so many times as like it as any other fault.
CONSISTENT, FAVOURITE = 0.9, 1.4
LEAST_LIKENESS = 0.06  # Its share even so. Two models that are broken in other ways share 0.01.
# A fitted amount may leave this much over the noise, for each part of the error that it explains.
# Or this ratio of squares, which is a correct engine's.
LEFT_OVER, SNUG = 0.25, 1.04
FLAT = 0.5  # Logits are flat if their own spread is under this share of their error.
LEAST_ROWS = 4  # Fewer name only a fault that explains nearly all.
LEAST_PROMISE = 0.2  # The share from which a fault is tried out of turn, and listed as a candidate.
NARROWING_GAIN = 1.1  # Fewer calls or layers must raise that share by this factor.
# A rival is fitted too if it has this much of the best fault's share. It loses by so many standard
# errors.
RIVAL_PROMISE, RIVAL_MARGIN = 0.5, 3.5
# The numbers of a row are not quite independent, nor are rows, which share their keys and values.
INFLATION = 2.0
# In so few rows, much of the noise can be one attention score's, which lies along many a bug.
FEW_ROWS = 8
# A parameter is refined while a step gains this many standard errors and this share of what is
# left, and until its slope is this near to 1: three digits.
STEP_GAIN, SETTLED_SLOPE = (3.0, 0.01), 0.003

# Scouting

CLEAR = 2.5  # Times 8-bit noise: an error that a few rows show as well as many.
TIED = 0.9  # The share of the best variant's promise from which later rows must decide.
QUICK_SHARE = 0.2  # Of 8-bit noise: the least error that is sought with 16-bit activations.
CALLS_RATIO = 1.5  # A fault is tried in fewer calls if it leaves so much more of all rows.
SPARED = 0.25  # Position 0 is spared if its error is under this share of a typical row's.
LAYER_ALIGNMENT = 0.2  # The correlation with a layer's absence, from which faults are tried in it.
LAYER_GAIN = 1.2  # A fault that is so much more like the error there gets its own set of layers.
RUINOUS = 0.3  # The least error of misread weights, over the logits' spread.

# Retracing position 0

# The largest relative change of a value, in the first replica and the last: float32's own error.
PERTURBATIONS = 1e-7, 7e-7
# Rows took one path if they are within this share of the rounding's error, or so many times
# float32's. Rows whose paths part early differ by a tenth of the rounding's error or more.
SAME_PATH = 0.02, 2.5
TRACEABLE = 10.0  # Times float32's error at position 0: the least that may be put down to a bug.

# Tokens

NEAR_TIE = 4.0  # Standard deviations of a margin: one token in 30,000 is further by chance.
# Samplers cut off the tail, usually after 40 or 50 tokens. A text with a rarer one was given.
SAMPLED_RANK = 64
WIDEST = 3.0  # No common rounding is this many times as noisy as Q8_0 activations.
TELLING_LENGTH = 16  # Fewer tokens of ordinary text may all be likely ones, as a sampler's are.
OFFSET_SLACK = 0.05  # Log-probabilities lose each row's offset, which changes a penalty a little.
LEAST_TEMPERATURE = 0.6  # A small bug changes a text as a lower temperature does.
# How much likelier a text must be under a cause than under a sampler, to name a bug or a rounding.
# A sampled text reaches such odds once in so many times, at most.
BUG_ODDS, ROUNDING_ODDS = 1e5, 1e3
RIVAL_ODDS = 100.0  # The same against another fault.
IMPLAUSIBLE = 1e-3  # A text is no sample if one at a temperature of 1 is as odd less often.
LEANING = 1.5  # Standard deviations by which a text must favour a fault, for all of it to be tried.

RUINED = 0.15  # The share of top tokens that a rounding changes, from which it needs a cure.

# Taps. Their errors are relative.

# What float32 gives: in a few steps, and in a long sum taken in any order. Or this many times what
# emulated float32 gives, if that is more.
STEP_TOLERANCE, SUM_TOLERANCE, ORDER_SLACK = 2e-6, 1e-5, 8.0
# For each position and each value of a head: ggml gets RoPE's frequencies by repeated products.
ANGLE_TOLERANCE = 1e-9
# Narrow floats round each step inside an operation too: above all, attention's scores. A sum that
# is kept in f16 is rounded once for each term.
NARROW_SLACK, ATTENTION_SLACK, HALF_SUM_SLACK = 4.0, 16.0, 1.5
RESEMBLANCE = 0.3  # The correlation with a rounding that shows it, though the bits differ.
BETTER_FIT = 0.9  # A later rounding replaces an earlier one if it leaves less than this share.
# An error stands out at this many times that of the same operation in other layers, or of the
# largest common rounding.
STANDS_OUT = 3.0
# The numbers of a row of attention come from a few scores. So many count as one.
DEPENDENT_NUMBERS = 16
# The shares of an operation's squared error for which a bug is named: if it leaves no more than a
# rounding would, and whatever it leaves.
OPERATION_SHARES = 0.6, 0.99
TIGHT = 1e-2  # An unexplained error below which taps say more than the logits' statistics.

# Two runs

LARGER_ERROR = 1.5  # Two draws of one rounding differ in size by less than this factor.
