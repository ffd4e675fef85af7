// `scripts/lint` installs these two packages outside the checkout.
module.exports = [
  require("@eslint/js").configs.recommended,
  { files: ["**/*.cjs"], languageOptions: { sourceType: "commonjs", globals: require("globals").node } },
  { files: ["api/server/status-page/*.js"], languageOptions: { sourceType: "module", globals: require("globals").browser } },
];
