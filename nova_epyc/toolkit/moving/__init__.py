# SPDX-License-Identifier: Apache-2.0
"""Plans migrations, exports them for other tools, and runs them."""
