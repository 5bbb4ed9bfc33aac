// .ci/run installs these under target/lint.
import js from "./target/lint/node_modules/@eslint/js/src/index.js";
import globals from "./target/lint/node_modules/globals/index.js";

export default [js.configs.recommended, { languageOptions: { globals: globals.browser } }];
