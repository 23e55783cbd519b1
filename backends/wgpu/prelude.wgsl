// Functions that kernels call. Each is printed only where it is used.
// WGSL leaves inf and NaN to the driver, and its built-in functions may be coarse, so most of them are wrapped.
// The printer declares `zero_bits`. It is 0, and the compiler cannot know that.

// x, rounded, with nothing known about how it was made or whether it is finite.
fn hidden(x: f32) -> f32 {
  return from_bits(bitcast<u32>(x));
}

// inf and NaN have no literal. This adds because hiding twice must not cancel, as ^ would, or merge, as | would.
fn from_bits(bits: u32) -> f32 {
  return bitcast<f32>(bits + zero_bits);
}

// Drivers fold x != x to false, so test the bits.
fn is_nan(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) > (0x7f800000u + zero_bits);
}

fn is_finite(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) < (0x7f800000u + zero_bits);
}

fn is_negative(x: f32) -> bool {
  return bitcast<u32>(x) >= 0x80000000u;
}

fn with_sign(x: f32, of_this: f32) -> f32 {
  return bitcast<f32>((bitcast<u32>(x) & 0x7fffffffu) | (bitcast<u32>(of_this) & 0x80000000u));
}

fn nan_if(x: f32, invalid: bool) -> f32 {
  return select(x, from_bits(0x7fc00000u), invalid);
}

fn max_f32(a: f32, b: f32) -> f32 {
  return nan_if(max(a, b), is_nan(a) | is_nan(b));
}

fn min_f32(a: f32, b: f32) -> f32 {
  return nan_if(min(a, b), is_nan(a) | is_nan(b));
}

// GPUs multiply by a reciprocal, which is flushed to 0 beyond 2^126. One correction makes 110.0 / 55.0 exactly 2.
fn div_f32(a: f32, b: f32) -> f32 {
  let scale = select(1.0, 0.25, abs(b) > 8.0e37);
  let rough = hidden(hidden(a * scale) / hidden(b * scale));
  let step = fma(-rough, b, a) / b;
  let both_zero = ((bitcast<u32>(a) | bitcast<u32>(b)) << 1u) == 0u;
  return nan_if(select(rough, hidden(rough + step), is_finite(step) & (abs(step) < abs(rough))), both_zero);
}

fn sqrt_f32(x: f32) -> f32 {
  let rough = hidden(sqrt(x));
  let step = fma(-rough, rough, x) / (2.0 * rough);
  return select(rough, rough + step, is_finite(step));
}

fn exp_f32(x: f32) -> f32 {
  return nan_if(select(exp(x), from_bits(0x7f800000u), x > 88.72283), is_nan(x));
}

fn expm1_f32(x: f32) -> f32 {
  let high = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0)));
  let series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * high)));
  return select(exp_f32(x) - 1.0, series, abs(x) < 0.35);
}

// log((1 + s) / (1 - s)), for the arguments near 1 at which the built-in has few right digits.
fn log_ratio(s: f32) -> f32 {
  let t = s * s;
  return 2.0 * s * (1.0 + t * (1.0 / 3.0 + t * (0.2 + t * (1.0 / 7.0 + t * (1.0 / 9.0)))));
}

fn log_f32(x: f32) -> f32 {
  let usual = select(log(x), log_ratio((x - 1.0) / (x + 1.0)), abs(x - 1.0) < 0.3);
  let result = select(select(x, usual, is_finite(x)), from_bits(0xff800000u), x == 0.0);
  return nan_if(result, (x < 0.0) | is_nan(x));
}

fn log1p_f32(x: f32) -> f32 {
  return select(log_f32(1.0 + x), log_ratio(x / (2.0 + x)), abs(x) < 0.3);
}

fn tanh_f32(x: f32) -> f32 {
  let grown = expm1_f32(2.0 * min(abs(x), 9.0));
  return nan_if(with_sign(select(grown / (grown + 2.0), 1.0, abs(x) >= 9.0), x), is_nan(x));
}

// A Taylor series near 0, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
fn erf_f32(x: f32) -> f32 {
  let s = x * x;
  let high = 1.0 / 42.0 - s * (1.0 / 216.0 - s * (1.0 / 1320.0 - s * (1.0 / 9360.0)));
  let series = 1.1283791671 * x * (1.0 - s * (1.0 / 3.0 - s * (0.1 - s * high)));
  let a = min(abs(x), 6.0);
  let t = 1.0 / (1.0 + 0.3275911 * a);
  let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  return nan_if(select(with_sign(1.0 - tail * exp(-a * a), x), series, s < 0.4), is_nan(x));
}

// 32 binary digits of 2 / pi, the last of them `place` digits after the point.
fn two_over_pi(place: u32) -> u32 {
  var digits = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u);
  let shift = place % 32u;
  return (digits[place / 32u] << shift) | ((digits[place / 32u + 1u] >> 1u) >> (31u - shift));
}

// The angle in units of 2^-32 turns, for |x| from 2^13. Whole turns fall off the top of the integer product.
fn phase_of(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  let digits = (bits & 0x7fffffu) | 0x800000u;
  let place = ((bits >> 23u) & 0xffu) - 120u;
  let phase = digits * two_over_pi(place) + u32(f32(digits) * f32(two_over_pi(place + 32u)) * 2.3283064e-10);
  return select(phase, 0u - phase, x < 0.0);
}

// sin(x + quarters * pi / 2). pi / 2 is taken off in three pieces, so large angles keep their digits.
fn sine_from(x: f32, quarters: i32) -> f32 {
  var k = round(x * 0.636619772);
  var r = hidden(fma(k, -4.837512969970703e-4, hidden(fma(k, -1.5703125, x))));
  r = clamp(fma(k, -7.549789954e-8, r), -1.0, 1.0);
  if (abs(x) >= 8192.0) {
    let phase = phase_of(x);
    let nearest = (phase + 0x20000000u) >> 30u;
    k = f32(nearest);
    r = f32(bitcast<i32>(phase - (nearest << 30u))) * 1.46291808e-9;
  }
  let s = r * r;
  let sine = r * (1.0 - s * (1.0 / 6.0 - s * (1.0 / 120.0 - s * (1.0 / 5040.0 - s * (1.0 / 362880.0)))));
  let cosine = 1.0 - s * (0.5 - s * (1.0 / 24.0 - s * (1.0 / 720.0 - s * (1.0 / 40320.0))));
  let quarter = i32(k) + quarters;
  let value = select(sine, cosine, (quarter & 1) != 0);
  return nan_if(select(value, -value, (quarter & 2) != 0), !is_finite(x));
}

fn sin_f32(x: f32) -> f32 {
  return sine_from(x, 0);
}

fn cos_f32(x: f32) -> f32 {
  return sine_from(x, 1);
}

fn atan2_f32(y: f32, x: f32) -> f32 {
  let small = min(abs(x), abs(y));
  let large = max(abs(x), abs(y));
  let ratio = select(select(div_f32(small, large), 1.0, small == large), 0.0, small == 0.0);
  let is_steep = ratio > 0.41421356;
  let t = select(ratio, (ratio - 1.0) / (ratio + 1.0), is_steep);
  let s = t * t;
  let high = 1.0 / 9.0 - s * (1.0 / 11.0 - s * (1.0 / 13.0 - s * (1.0 / 15.0 - s * (1.0 / 17.0))));
  var angle = t * (1.0 - s * (1.0 / 3.0 - s * (0.2 - s * (1.0 / 7.0 - s * high)))) + select(0.0, 0.785398163, is_steep);
  angle = select(angle, 1.570796327 - angle, abs(y) > abs(x));
  angle = select(angle, 3.141592654 - angle, is_negative(x));
  return nan_if(with_sign(angle, y), is_nan(x) | is_nan(y));
}

// Small whole exponents are multiplied out, so that 3.0 ** 3.0 is exactly 27.
fn pow_f32(a: f32, b: f32) -> f32 {
  let is_whole = b == floor(b);
  let is_odd = is_whole & (abs(b) < 16777216.0) & ((u32(min(abs(b), 16777216.0)) & 1u) == 1u);
  var size = exp_f32(b * log_f32(abs(a)));
  if (is_whole & (abs(b) < 32.0)) {
    let n = u32(abs(b));
    let x = abs(a);
    let x2 = x * x;
    let x4 = x2 * x2;
    let x8 = x4 * x4;
    size = select(1.0, x, (n & 1u) != 0u) * select(1.0, x2, (n & 2u) != 0u) * select(1.0, x4, (n & 4u) != 0u);
    size = size * select(1.0, x8, (n & 8u) != 0u) * select(1.0, x8 * x8, (n & 16u) != 0u);
    size = select(size, div_f32(1.0, size), b < 0.0);
  }
  let invalid = is_nan(a) | is_nan(b) | ((a < 0.0) & is_finite(a) & !is_whole);
  let is_one = ((b == 0.0) & !is_nan(b)) | ((a == 1.0) & !is_nan(a)) | ((a == -1.0) & !is_finite(b) & !invalid);
  return select(nan_if(select(size, -size, is_odd & is_negative(a)), invalid), 1.0, is_one);
}

// Long division of the significands, which is exact whatever the quotient.
fn rem_f32(a: f32, b: f32) -> f32 {
  let x = bitcast<u32>(a) & 0x7fffffffu;
  let y = bitcast<u32>(b) & 0x7fffffffu;
  if (!is_finite(a) | is_nan(b) | (y < 0x800000u)) {
    return from_bits(0x7fc00000u);
  }
  if (x < y) {
    return a;
  }
  let divisor = (y & 0x7fffffu) | 0x800000u;
  var rest = ((x & 0x7fffffu) | 0x800000u) % divisor;
  for (var left = (x >> 23u) - (y >> 23u); left > 0u; left -= min(left, 8u)) {
    rest = (rest << min(left, 8u)) % divisor;
  }
  return with_sign(hidden(f32(rest) * 1.1920928955078125e-7) * bitcast<f32>(y & 0x7f800000u), a);
}

fn div_u32(a: u32, b: u32) -> u32 {
  return select(a / max(b, 1u), 0u, b == 0u);
}

fn rem_u32(a: u32, b: u32) -> u32 {
  return a % max(b, 1u);
}

// Drivers disagree about negative operands, so divide the magnitudes.
fn div_i32(a: i32, b: i32) -> i32 {
  let size = bitcast<i32>(div_u32(bitcast<u32>(abs(a)), bitcast<u32>(abs(b))));
  return select(size, -size, (a < 0) != (b < 0));
}

fn rem_i32(a: i32, b: i32) -> i32 {
  let size = bitcast<i32>(rem_u32(bitcast<u32>(abs(a)), bitcast<u32>(abs(b))));
  return select(size, -size, a < 0);
}

// pack2x16float may round in any direction, so round to even here.
fn float16_bits(x: f32) -> u32 {
  let bits = bitcast<u32>(x) & 0x7fffffffu;
  var half = (bits - 0x37fff001u + ((bits >> 13u) & 1u)) >> 13u;
  half = select(half, u32(round(min(abs(x), 1.0) * 16777216.0)), bits < 0x38800000u);
  half = select(half, select(0x7c00u, 0x7e00u, is_nan(x)), bits >= 0x477ff000u);
  return half | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn float16_pair(x: f32, y: f32) -> u32 {
  return float16_bits(x) | (float16_bits(y) << 16u);
}

fn bfloat16_bits(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}

fn mix_round(x: vec2<u32>, turn: u32) -> vec2<u32> {
  let sum = x.x + x.y;
  return vec2<u32>(sum, ((x.y << turn) | (x.y >> (32u - turn))) ^ sum);
}

// Threefry-2x32 with 20 rounds (Salmon and others, 2011).
fn random_u32(counter: u32, k0: u32, k1: u32) -> u32 {
  let k2 = (k0 ^ k1) ^ 0x1bd11bdau;
  // Mesa walks every path of a condition that only parameters feed, and these rounds have billions. zero_bits stops it.
  var x = vec2<u32>(counter + zero_bits + k0, k1);
  x = mix_round(mix_round(mix_round(mix_round(x, 13u), 15u), 26u), 6u) + vec2<u32>(k1, k2 + 1u);
  x = mix_round(mix_round(mix_round(mix_round(x, 17u), 29u), 16u), 24u) + vec2<u32>(k2, k0 + 2u);
  x = mix_round(mix_round(mix_round(mix_round(x, 13u), 15u), 26u), 6u) + vec2<u32>(k0, k1 + 3u);
  x = mix_round(mix_round(mix_round(mix_round(x, 17u), 29u), 16u), 24u) + vec2<u32>(k1, k2 + 4u);
  return mix_round(mix_round(mix_round(mix_round(x, 13u), 15u), 26u), 6u).x + k2;
}
