import js from "@eslint/js";

// tsc knows the browser's globals, and reports any other undefined name.
const rules = { "no-undef": "off", eqeqeq: "error" };

export default [{ ignores: ["**/vendor/"] }, js.configs.recommended, { rules }];
